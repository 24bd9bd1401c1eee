"""What a user's subclass has changed. A fast path that would bypass such a change must stay off."""

import inspect
from functools import cache

from torch import nn

_TORCH_LAYERS = (nn.Embedding, nn.Identity, nn.Linear, nn.ModuleList, nn.GRU, nn.LSTM)  # those that nmt's models use


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Whether any of these methods is not that of `base`."""
    return any(name in vars(instance) or getattr(type(instance), name) is not getattr(base, name) for name in methods)


def is_overridden_after(instance: object, method: str, other: str) -> bool:
    """Whether the class that defines `method` only inherits `other`, which then knows nothing of the override."""
    owner = next(one for one in (instance, *type(instance).__mro__) if vars(one).keys() & {method, other})
    return other not in vars(owner)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_plain(module: nn.Module, cls: type) -> bool:
    """Whether calling the module runs just the `forward` of `cls`. It is quick, and torch.compile can trace it."""
    return type(module) is cls and not has_hooks(module) and "forward" not in module.__dict__


def is_stock(*modules: nn.Module | None) -> bool:
    """Whether these modules and all their children are of nmt's own classes, with no hook or patched method."""
    children = [child for module in modules if module is not None for child in module.modules()]
    return all(map(_is_stock_class, {*map(type, children)})) and not any(map(is_patched, children))


def is_patched(module: nn.Module) -> bool:
    """Whether this instance has a hook, or a method that is not its class's."""
    cls: type = type(module)
    # torch.compile and activation checkpointing wrap a layer's `forward`, and leave the `original` in the wrapper.
    methods = ((name, getattr(module, name)) for name in vars(module).keys() & _method_names(cls))
    return has_hooks(module) or any(
        getattr(getattr(method, "original", method), "__func__", None) is not getattr(cls, name)
        for name, method in methods
    )


@cache
def _method_names(cls: type) -> set[str]:
    return {name for name in dir(cls) if inspect.isfunction(getattr(cls, name, None))}


def _is_stock_class(cls: type) -> bool:
    """Its functions must be from nmt too, or from torch's decorators, since users may patch a class."""
    if not cls.__module__.startswith("nmt."):
        return cls in _TORCH_LAYERS
    functions = filter(inspect.isfunction, vars(cls).values())
    return all(function.__globals__["__name__"].startswith(("nmt.", "torch.")) for function in functions)
