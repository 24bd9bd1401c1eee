"""The `devices` and `precision` keys, which training and decoding share."""

from typing import Any

from nmt.options import option


def devices_option() -> Any:
    return option("auto", "auto (all GPUs, else the CPU), a count of processes, or a list such as [cuda:0,cuda:2].")


def precision_option() -> Any:
    return option("auto", "auto is the fastest type that the hardware supports.", choices=PRECISIONS)


def decoding_precision_option() -> Any:
    doc = "auto is the fastest floating-point type that the hardware supports. int8 is faster still, on a CPU."
    return option("auto", doc, choices=DECODING_PRECISIONS)


PRECISIONS = ("auto", "fp32", "tf32", "bf16", "fp16")
DECODING_PRECISIONS = (*PRECISIONS, "int8")
