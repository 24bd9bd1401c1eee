"""The `devices` and `precision` options, which training and decoding share."""

from typing import Any

from nmt.options import option

PRECISIONS = ("auto", "fp32", "tf32", "bf16", "fp16")
DECODING_PRECISIONS = (*PRECISIONS, "int8")
_PRECISION_DOC = (
    "Number format for GEMMs. auto is the fastest floating-point type that all the devices support. "
    "tf32 is fp32 on a GPU's TF32 tensor cores."
)


def devices_option() -> Any:
    doc = (
        "auto (all GPUs, or else the CPU), a device such as cpu or cuda:1, a number of processes, or a list with a "
        "process for each entry, such as [cuda:0,cuda:2]. A list may repeat a device, but not mix CPUs and GPUs. "
        "Processes divide the CPU threads evenly, and are limited to the number of CPUs or GPUs, or 8 if that is more."
    )
    return option("auto", doc)


def precision_option() -> Any:
    return option("auto", f"{_PRECISION_DOC} fp16 uses loss scaling.", choices=PRECISIONS)


def decoding_precision_option() -> Any:
    return option("auto", f"{_PRECISION_DOC} On a CPU, int8 is faster still.", choices=DECODING_PRECISIONS)
