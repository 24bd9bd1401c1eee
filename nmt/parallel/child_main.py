"""The main program of a `ChildProcess`. It replies to its parent's messages until it is killed."""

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


class _ParentLogHandler(logging.Handler):
    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):  # hide our progress bar until the parent has written the line
            self._parent.send(("log", (record.levelno, record.getMessage())))
            self._parent.recv()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    os._exit(1)


def _serve(parent: Connection) -> None:
    """A failed child stays alive, so that its parent gets the real error before other ranks' collectives fail."""
    handler = None
    reply: tuple[str, object]
    while True:
        payload = parent.recv_bytes()
        try:
            message = pickle.loads(payload)
            if handler:
                reply = ("value", handler(message))
            else:
                handler, reply = message(), ("value", None)
        except Exception as error:
            reply = ("error", picklable_error(error))
        for stream in filter(None, (sys.stdout, sys.stderr)):  # the parent kills us, so nothing is flushed at exit
            with suppress(OSError):
                stream.flush()
        parent.send_bytes(cloudpickle.dumps(reply))


if __name__ == "__main__":
    connection, parent_pid = Connection(int(sys.argv[1])), int(sys.argv[2])
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    log.handlers, log.propagate = [_ParentLogHandler(connection)], False
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed process could leak
    with suppress(EOFError, OSError):  # the parent has exited
        _serve(connection)
    os._exit(1)
