"""The C++ kernels: which build this processor runs, and how to call it.

They are plain C libraries, so they outlive a change of torch. ctypes releases the interpreter lock for each call.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nmt.errors import UserError, unknown
from nmt.log import log

SWITCH = "NMT_KERNELS"
FOLDER = Path(__file__).with_name("kernels")


class Build(NamedTuple):
    needs: tuple[str, ...]  # of the processor, by torch's names
    panel: int  # PANEL in kernels/products.h
    sums_in_16_bits: bool = False


_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
BUILDS = {  # the fastest first; setup.py has their compiler flags
    "avx512_vnni": Build((*_AVX512, "avx512_vnni"), 64),
    "avx512": Build(_AVX512, 64, sums_in_16_bits=True),
    "avx_vnni": Build(("avx2", "fma3", "avx_vnni"), 16),
    "avx2": Build(("avx2", "fma3"), 16, sums_in_16_bits=True),
}

_INTERFACE = 3
_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int64, "d": c_double}
_ARGUMENTS = {
    "linear": "ppiipp",
    "attention": "p",
    "normalise": "piippdp",
    "log_softmax": "pii",
    "top_k": "piiipp",
    "copy_rows": "pippipii",
    "run_stack": "ppppppp",
}


class Kernels:
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name, self.build = name, BUILDS[name]
        self._functions = {kernel: library[kernel] for kernel in _ARGUMENTS}
        for kernel, function in self._functions.items():
            function.argtypes = [_TYPES[letter] for letter in _ARGUMENTS[kernel] + "i"]
            function.restype = ctypes.c_bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _required, (self.name,)

    @property
    def has_bf16(self) -> bool:
        return "avx512_f" in self.build.needs and bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def __call__(self, kernel: str, *arguments: Any) -> None:
        """On as many threads as torch would take. The caller keeps the tensors alive, and vouches for their shapes."""
        if not self._functions[kernel](*arguments, torch.get_num_threads()):
            raise MemoryError(f"the {kernel} kernel cannot allocate memory")


def supported() -> list[str]:
    """The builds that this processor can run."""
    features = torch.cpu.get_capabilities()
    return [name for name, build in BUILDS.items() if all(map(features.get, build.needs))]


def installed(name: str) -> Kernels | None:
    path = next(FOLDER.glob(f"{name}.*so"), None)
    if path is None:
        return None
    library = ctypes.CDLL(str(path))
    library.has_interface.restype = ctypes.c_bool
    return Kernels(name, library) if library.has_interface(_INTERFACE) else None


def _required(name: str) -> Kernels:
    if not (found := name in supported() and installed(name)):
        raise UserError(f"{SWITCH}={name} is not built, or this processor cannot run it; unset {SWITCH}")
    return found


@cache
def _best() -> Kernels | None:
    wanted = os.environ.get(SWITCH, "").strip().lower()
    if wanted == "none":
        return None
    if wanted:
        if wanted not in BUILDS:
            raise unknown(SWITCH, wanted, [*BUILDS, "none"])
        return _required(wanted)
    best = next(filter(None, map(installed, supported())), None)
    if not best:
        cure = "install g++, and then nmt again" if supported() else "they need an x86 processor with AVX2"
        log.warning(f"Decoding runs in plain PyTorch, without the faster C++ kernels: {cure}.")
    return best


_chosen: list[Kernels | None] = []


def kernels() -> Kernels | None:
    return _chosen[-1] if _chosen else _best()


def kernels_for(x: Tensor) -> Kernels | None:
    """They have no gradients, so they serve only in inference mode."""
    return kernels() if x.is_cpu and torch.is_inference_mode_enabled() else None


@contextmanager
def using(chosen: Kernels | None) -> Iterator[None]:
    """In all threads. With None, every op runs in PyTorch."""
    _chosen.append(chosen)
    try:
        yield
    finally:
        _chosen.pop()
