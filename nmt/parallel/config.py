"""The `devices` and `precision` keys, which training and decoding share."""

from typing import Any

from nmt.options import option


def devices_option() -> Any:
    return option("auto", "One device, such as cpu or [cuda:1]. auto is the first GPU, else the CPU.")


def precision_option() -> Any:
    return option("auto", "auto is the fastest type that the hardware supports.", choices=PRECISIONS)


PRECISIONS = ("auto", "fp32", "bf16", "fp16")
