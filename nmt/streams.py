"""Standard streams that were closed when the program started, as by `2>&-`."""

import io
import os
import sys

# Input and output are opened the wrong way round, so that using them still fails. Messages are just dropped.
_STREAMS = {"stdin": (0, os.O_WRONLY, "r"), "stdout": (1, os.O_RDONLY, "w"), "stderr": (2, os.O_WRONLY, "w")}


def reopen_closed(*names: str) -> None:
    """On the null device. Else the next file to be opened gets the descriptor, and libraries write into it."""
    for name in names:
        descriptor, flags, _ = _STREAMS[name]
        try:
            os.fstat(descriptor)
        except OSError:
            if (opened := os.open(os.devnull, flags)) != descriptor:
                os.dup2(opened, descriptor)
                os.close(opened)
            os.set_inheritable(descriptor, True)
    for name in names:
        if getattr(sys, name) is None:  # not on the descriptor, which one of the program's files may have taken
            _, flags, mode = _STREAMS[name]
            file = io.FileIO(os.open(os.devnull, flags), mode)
            setattr(sys, name, io.TextIOWrapper(file, "utf-8", "replace", write_through=True))
