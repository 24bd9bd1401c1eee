"""The program that a `Child` runs: it answers its parent's messages until it is killed."""

import logging
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle
from tqdm import tqdm

from nmt.errors import picklable_error
from nmt.log import log


class _ToParent(logging.Handler):
    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):  # our progress bar makes way until the parent has written
            self._parent.send(("note", (record.levelno, record.getMessage())))
            self._parent.recv()


def _die_with(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(0.1)
    os._exit(1)


def _serve(parent: Connection) -> None:
    """A child that has failed stays alive, so that its parent hears the cause before its peers feel the effect."""
    server = None
    answer: tuple[str, object]
    while True:
        content = parent.recv_bytes()
        try:
            message = pickle.loads(content)
            if server:
                answer = ("value", server(message))
            else:
                server, answer = message(), ("value", None)
        except Exception as error:
            answer = ("error", picklable_error(error))
        for stream in filter(None, (sys.stdout, sys.stderr)):  # it will be killed, with no flush
            with suppress(OSError):
                stream.flush()
        parent.send_bytes(cloudpickle.dumps(answer))


if __name__ == "__main__":
    connection, parent_id = Connection(int(sys.argv[1])), int(sys.argv[2])
    threading.Thread(target=_die_with, args=[parent_id], daemon=True).start()
    log.handlers, log.propagate = [_ToParent(connection)], False
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process could leak
    with suppress(EOFError, OSError):  # the parent has gone
        _serve(connection)
    os._exit(1)
