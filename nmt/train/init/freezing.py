"""`train.freeze`: parts of a model that get no gradients, and so no optimizer state either."""

from collections.abc import Collection

from torch import Tensor

from nmt.errors import UserError
from nmt.log import log
from nmt.models.contract import Model

_EMBEDDINGS = ("source_embedding.weight", "target_embedding.weight", "head.weight", "head.bias")
_ENCODER = ("encoder", "source_", "neighbours.")  # how its parameters' names start


def freeze(model: Model, parts: Collection[str]) -> None:
    """The encoder includes the source embeddings, unless the decoder shares them."""
    names = dict[Tensor, list[str]]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    members = {
        "embeddings": [one for one, tied in names.items() if any(name in _EMBEDDINGS for name in tied)],
        "encoder": [one for one, tied in names.items() if all(name.startswith(_ENCODER) for name in tied)],
    }
    for part in parts:
        if not members[part]:
            raise UserError(
                f"train.freeze finds no {part} in {type(model).__name__}; set requires_grad in its __init__"
            )
        for weight in members[part]:
            weight.requires_grad_(False)
    frozen = sum(one.numel() for one in names if not one.requires_grad)
    log.info(f"{frozen / sum(map(Tensor.numel, names)):.0%} of the parameters are frozen.")
