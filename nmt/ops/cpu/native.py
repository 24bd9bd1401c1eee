"""Loads the build of the C++ kernels that suits this CPU, and calls it.

The builds are plain C libraries, so they survive an upgrade of torch. ctypes releases the GIL during each call.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nmt.errors import UserError, unknown
from nmt.log import log
from nmt.ops.autograd import compute_dtype

ENV_VAR = "NMT_KERNELS"
FOLDER = Path(__file__).with_name("kernels")


class Build(NamedTuple):
    needs: tuple[str, ...]  # CPU features, by torch's names
    panel: int  # PANEL in kernels/gemm.h
    sums_in_16_bits: bool = False  # it has no VNNI: see `quantize_weight`


_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
BUILDS = {  # the fastest first; setup.py has their compiler flags
    "amx": Build((*_AVX512, "avx512_vnni", "avx512_bf16", "amx_bf16"), 64),
    "avx512_vnni": Build((*_AVX512, "avx512_vnni"), 64),
    "avx512": Build(_AVX512, 64, sums_in_16_bits=True),
    "avx_vnni": Build(("avx2", "fma3", "avx_vnni"), 16),
    "avx2": Build(("avx2", "fma3"), 16, sums_in_16_bits=True),
}

_INTERFACE = 10  # `has_interface` in kernels/kernels.cpp
_ARGUMENTS = {  # p: pointer, i: int64, d: double, t: `TensorArgument`. Each kernel also takes the thread count.
    "apply_epilogue": "tip",
    "apply_rope": "tiiiipd",
    "attention": "p",
    "copy_outputs": "ppppi",
    "copy_rows": "pippipii",
    "exp_shifted": "piitp",
    "gated_activation": "ttiipt",
    "gated_activation_backward": "ttiipttt",
    "gemm": "tiiitp",
    "linear": "ppiipp",
    "log_softmax": "pii",
    "lstm_cell": "tttiittt",
    "lstm_cell_backward": "tttttiitt",
    "normalize": "piippdt",
    "normalize_backward": "piipidttpip",
    "prepack": "tiiit",
    "relu_backward": "ttidt",
    "run_stack": "pppppppp",
    "shortlist_linear": "pppiip",
    "shortlist_top_k": "pppiiippipp",
    "skipgram": "ppiipppiiid",
    "sparse_gemm": "tiiitp",
    "top_k": "piiiippippipp",
    "update_beams": "ppiiiippip",
    "varlen_attention": "p",
}
_IS_BF16 = {torch.float32: False, torch.bfloat16: True}


class TensorArgument(ctypes.Structure):
    """`Tensor` in kernels/tensor.h."""

    _fields_ = (("data", c_void_p), ("is_bf16", c_int64))

    @classmethod
    def from_param(cls, tensor: Tensor | None) -> "TensorArgument":
        if tensor is None:
            return cls()
        assert tensor.is_contiguous() and tensor.is_cpu
        return cls(tensor.data_ptr(), _IS_BF16[tensor.dtype])


_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int64, "d": c_double, "t": TensorArgument}


class Kernels:
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name, self.build = name, BUILDS[name]
        features = _features()
        self.has_bf16 = "avx512_f" in self.build.needs and bool(features.get("avx512_bf16"))
        self._has_amx = bool(features.get("amx_bf16"))
        self._functions = {kernel: library[kernel] for kernel in _ARGUMENTS}
        for kernel, function in self._functions.items():
            function.argtypes = [_TYPES[letter] for letter in _ARGUMENTS[kernel] + "i"]
            function.restype = ctypes.c_bool

    def decodes_in(self, dtype: torch.dtype) -> bool:
        """Whether inference should use our GEMM. In bf16, torch's GEMM with AMX is faster than ours without it."""
        return dtype == torch.float32 or (dtype == torch.bfloat16 and self.has_bf16 and not self._has_amx)

    def trains_in(self, dtype: torch.dtype) -> bool:
        return self.decodes_in(dtype) or (dtype == torch.bfloat16 and self.name == "amx")

    def __call__(self, kernel: str, *arguments: Any) -> None:
        """Run a kernel on torch's number of threads. The caller checks the shapes and keeps the tensors alive."""
        if not self._functions[kernel](*arguments, torch.get_num_threads()):
            raise MemoryError(f"the {kernel} kernel cannot allocate memory")


def _features() -> dict[str, Any]:
    """The CPU's features. AMX counts only once Linux has allowed this process to use it."""
    features = torch.cpu.get_capabilities()
    return {**features, "amx_bf16": features.get("amx_bf16") and torch.cpu._init_amx()}


def supported() -> list[str]:
    """The builds that this processor and system can run."""
    features = _features() if sys.platform != "win32" else {}
    return [name for name, build in BUILDS.items() if all(map(features.get, build.needs))]


def installed(name: str) -> Kernels | None:
    """Load a build, or return None if it has not been built. Raises OSError if it exists but cannot be used."""
    path = next(FOLDER.glob(f"{name}.*so"), None)
    if path is None:
        return None
    if _is_truncated(path.read_bytes()):
        raise OSError(f"{path} is truncated")
    library = ctypes.CDLL(str(path))
    with suppress(AttributeError):  # it lacks a kernel
        library.has_interface.restype = ctypes.c_bool
        if library.has_interface(_INTERFACE):
            return Kernels(name, library)
    raise OSError(f"{path} was built from other sources")


def _is_truncated(content: bytes) -> bool:
    """The loader would crash with a bus error. An ELF file ends with its section headers, and byte 40 says where."""
    return content.startswith(b"\x7fELF") and len(content) <= int.from_bytes(content[40:48], "little")


def _load_required(name: str) -> Kernels:
    if name not in BUILDS:
        raise unknown(ENV_VAR, name, [*BUILDS, "none"])
    try:
        build = name in supported() and installed(name)
    except OSError as error:
        raise UserError(f"{ENV_VAR}={name} cannot be loaded ({error}); install nmt again, or unset {ENV_VAR}") from None
    if not build:
        raise UserError(f"{ENV_VAR}={name} is not built, or this machine cannot run it; unset {ENV_VAR}")
    return build


@cache
def _best() -> Kernels | None:
    if name := os.environ.get(ENV_VAR, "").strip().lower():
        return None if name == "none" else _load_required(name)
    hint = "install g++, and then nmt again" if supported() else "they need Linux, and an x86 processor with AVX2"
    try:
        if best := next(filter(None, map(installed, supported())), None):
            return best
    except OSError as error:
        hint = f"they cannot be loaded ({error}); install nmt again on this machine"
    log.warning(f"nmt runs in plain PyTorch, without the faster C++ kernels: {hint}.")
    return None


_overrides: list[Kernels | None] = []


def kernels() -> Kernels | None:
    return _overrides[-1] if _overrides else _best()


def training_kernels(*tensors: Tensor) -> Kernels | None:
    """The kernels, if they apply: on a CPU, in fp32 or bf16, with gradients on, and outside torch.compile."""
    if torch.compiler.is_compiling() or not (tensors[0].is_cpu and torch.is_grad_enabled()):
        return None
    are_supported = all(tensor.dtype in _IS_BF16 and tensor.numel() and tensor.dim() for tensor in tensors)
    return kernels() if are_supported and compute_dtype(tensors[0]) in _IS_BF16 else None


@contextmanager
def using(override: Kernels | None) -> Iterator[None]:
    """Override the choice of kernels in all threads. With None, every op runs in PyTorch."""
    _overrides.append(override)
    try:
        yield
    finally:
        _overrides.pop()
