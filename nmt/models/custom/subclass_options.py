"""The options of a user's class: those that its constructors name, and those that it hands to the Transformer."""

import inspect
from typing import Any

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.models.config import TransformerConfig

_ANY_VOCABULARY = Vocabulary(64, pad=0, bos=2, eos=3)


def takes_any_option(cls: type) -> bool:
    return any(arg.kind is arg.VAR_KEYWORD for arg in inspect.signature(cls).parameters.values())


def named_options(classes: list[type]) -> dict[str, Any]:
    """The options and defaults of a class, and of each ancestor that gets its `**options`."""
    found: dict[str, Any] = {}
    for cls in classes:
        parameters = inspect.signature(cls).parameters.values()
        positional = [arg for arg in parameters if arg.kind in (arg.POSITIONAL_ONLY, arg.POSITIONAL_OR_KEYWORD)]
        named = [*positional[3:], *(arg for arg in parameters if arg.kind is arg.KEYWORD_ONLY)]
        found = {arg.name: arg.default for arg in named} | found
        if not takes_any_option(cls):
            break
    return found


class _Reached(Exception):
    pass


def transformer_config(cls: type, arguments: dict[str, Any]) -> TransformerConfig:
    """The config that a subclass would build with. Its constructor may set options itself, such as `copy=True`."""
    import torch

    from nmt.models.transformer import Transformer

    class StopsEarly(Transformer):
        def __init__(self, source: Vocabulary, target: Vocabulary, joint: bool, **options: Any) -> None:
            raise _Reached(options)

    probe = StopsEarly if cls is Transformer else type(cls.__name__, (cls, StopsEarly), {})
    try:
        with torch.random.fork_rng(devices=[]):  # a constructor that names its parent is not stopped
            config: TransformerConfig = probe(_ANY_VOCABULARY, _ANY_VOCABULARY, True, **arguments).config
    except _Reached as reached:
        config = TransformerConfig(**reached.args[0])
    return config
