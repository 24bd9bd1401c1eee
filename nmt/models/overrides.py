"""What a user's subclass has changed. A fast path that would bypass such a change must stay off."""

from torch import nn

_TORCH_LAYERS = (nn.Embedding, nn.Identity, nn.Linear, nn.ModuleList, nn.GRU, nn.LSTM)  # those that nmt's models use


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Whether any of these methods is not that of `base`."""
    return any(name in vars(instance) or getattr(type(instance), name) is not getattr(base, name) for name in methods)


def is_overridden_after(instance: object, method: str, other: str) -> bool:
    """Whether the class that defines `method` only inherits `other`, which then knows nothing of the override."""
    owner = next(cls for cls in type(instance).__mro__ if vars(cls).keys() & {method, other})
    return other not in vars(owner)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_stock(*modules: nn.Module | None) -> bool:
    """Whether these modules and all their children are of nmt's own classes, with no hook or patched method."""
    return all(_is_stock(child) for module in modules if module is not None for child in module.modules())


def _is_stock(module: nn.Module) -> bool:
    cls = type(module)
    if has_hooks(module) or not (cls in _TORCH_LAYERS or cls.__module__.startswith("nmt.")):
        return False
    # torch.compile and activation checkpointing wrap a layer's `forward`, and leave the `original` in the wrapper.
    patched = ((getattr(cls, name, None), getattr(value, "original", value)) for name, value in vars(module).items())
    return all(getattr(value, "__func__", None) is method for method, value in patched if callable(method))
