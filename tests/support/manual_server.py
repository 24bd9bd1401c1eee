"""Runs the manual's Python programs at a small size, each in a fork of one process that has done the slow imports.

`serve SOCKET` is that process. `call SOCKET PROGRAM ARGUMENT...` replaces a program: it passes on its streams,
folder and environment, and exits with the program's status. It must start fast, so the server imports lazily.
"""

import json
import os
import socket
import sys

MOST = {"feed_forward": 32, "width": 512}
MOST |= {f"{side}_{unit}": 1 for side in ("encoder", "decoder") for unit in ("layers", "steps")}
# What torch and the commands import only on first use
LATE_IMPORTS = ("torch._dynamo", "torch.utils.tensorboard", "tokenizers")


def call(address, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
        sys.exit(int(server.recv(8) or 1))


def serve(address):
    import gc
    from importlib import import_module
    from importlib.metadata import entry_points
    from pkgutil import walk_packages
    from socketserver import ForkingMixIn, StreamRequestHandler, UnixStreamServer
    from unittest.mock import patch

    import nmt
    from nmt.parallel.devices import choose_devices

    # Each further device would start a process. This comes before the imports that bind the name.
    patch("nmt.parallel.devices.choose_devices", lambda asked: choose_devices(asked)[:1]).start()
    for name in (*LATE_IMPORTS, *(module.name for module in walk_packages(nmt.__path__, "nmt."))):
        if not name.endswith(".spark"):
            import_module(name)

    fit_job = nmt.train.fit.fit_job
    patch("nmt.train.fit.fit_job", lambda config, *others: fit_job(_small(config), *others)).start()
    patch("nmt.train.trainer.make_mfu_estimator", return_value=None).start()  # it would double a tiny run's time
    scripts = entry_points(group="console_scripts")
    nmt.cli.train.main.__self__.plan(["seed=1"])  # Hydra's first use is its slowest

    class Handler(StreamRequestHandler):
        def handle(self):
            for number, stream in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
                os.dup2(stream, number)
            sys.argv, folder, environment = json.loads(self.rfile.readline())
            os.chdir(folder)
            os.environ.update(environment)
            status = _status(_python if sys.argv[0] == "python" else scripts[sys.argv[0]].load())
            self.wfile.write(b"%d" % status)

    class Server(ForkingMixIn, UnixStreamServer):
        pass

    gc.freeze()  # else a fork's first collection copies all the memory
    with Server(address, Handler) as server:
        print("ready", flush=True)
        server.serve_forever()


def _small(config):
    from dataclasses import replace

    sizes = {key: min(getattr(config.model, key), most) for key, most in MOST.items() if hasattr(config.model, key)}
    if config.init:  # it has a size of its own
        sizes = {}
    elif "width" in sizes and not config.vectors.files():  # which must fit the width that the manual says
        sizes["width"] = 32
    return replace(
        config,
        model=config.model.replace(**sizes),
        data=replace(config.data, batch_tokens=64, max_length=min(config.data.max_length, 128)),
        train=replace(config.train, max_steps=1),
    )


def _python():
    import runpy
    from pathlib import Path

    del sys.argv[0]
    if sys.argv[0] == "-c":
        exec(sys.argv[1], {"__name__": "__main__"})
        return
    sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _status(program):
    import traceback

    try:
        program()
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        return int(bool(end.code))
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "serve" else call(sys.argv[2], sys.argv[3:])
