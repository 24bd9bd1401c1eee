"""Any torch optimizer: building one from a user's class or factory, stepping it, and saving its state exactly."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from nmt.errors import UserError, one_line, unknown
from nmt.models.custom.importing import describe, import_object
from nmt.parallel.ranks import shared_rng
from nmt.train.optim.config import CustomOptimizerConfig
from nmt.train.run.user_state import decode_state, encode_state

_CHANGEABLE = ("lr", "weight_decay")  # on resuming. Other arguments, such as amsgrad, may decide what the state holds.
_TORCH_ATTRIBUTES = ("defaults", "state", "param_groups")


def resolve_optimizer(config: CustomOptimizerConfig) -> CustomOptimizerConfig:
    """Import it, and if it needs no names, try it out. Return the config with its `lr` and its `fixed_options`."""
    config = copy.copy(config)
    if isinstance(config._target_, str):
        config._target_ = import_object(config._target_, "optimizer")
    if not callable(config._target_):
        raise UserError(f"optim._target_ must be an optimizer's class, not a {type(config._target_).__name__}")
    defaults = {name: one.default for name, one in _parameters(config._target_).items()}
    if config.lr is None and isinstance(defaults.get("lr"), int | float):
        config.lr = defaults["lr"]
    if config.lr is None and defaults.get("lr") is inspect.Parameter.empty:
        raise UserError(f"{config.label} has no default learning rate; set optim.lr")
    arguments = {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}
    arguments, target = arguments | config.arguments, None
    if not _takes_names(config._target_):
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            optimizer = _build(
                config, {"matrix": nn.Parameter(torch.ones(2, 2)), "vector": nn.Parameter(torch.ones(2))}
            )
        config.lr = _base_lr(config, optimizer) if config.lr is None else config.lr
        arguments, target = arguments | getattr(optimizer, "defaults", {}), describe(type(optimizer))
    elif config.lr is None:
        raise UserError(f"{config.label} needs a default learning rate; define it with (named_parameters, lr=0.001)")
    fixed = {name: _as_json(value) for name, value in arguments.items() if name not in _CHANGEABLE}
    config.fixed_options = {"_target_": target, **fixed}
    return config


def _takes_names(factory: Any) -> bool:
    return next(iter(inspect.signature(factory).parameters), "").startswith("named")


def _parameters(factory: Any) -> dict[str, inspect.Parameter]:
    """All but the first, which takes the weights."""
    return dict(list(inspect.signature(factory).parameters.items())[1:])


def _takes_any(factory: Any) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in _parameters(factory).values())


def _takes_lr(factory: Any) -> bool:
    return "lr" in _parameters(factory) or (isinstance(factory, type) and _takes_any(factory))


def _build(config: CustomOptimizerConfig, weights: Mapping[str, Tensor]) -> Optimizer:
    factory, arguments = config._target_, dict(config.arguments)
    if config.lr is not None and _takes_lr(factory):
        arguments["lr"] = config.lr
    if config.weight_decay is not None:
        arguments["weight_decay"] = config.weight_decay
    parameters = _parameters(factory)
    for name, value in arguments.items():
        if name not in parameters and not _takes_any(factory):
            options = dict.fromkeys(f"optim.{key}" for key in (*parameters, *config.OWN_OPTIONS))
            raise UserError(f"{config.label} has an {unknown('option', f'optim.{name}', options)}")
        if isinstance(value, list) and isinstance(getattr(parameters.get(name), "default", None), tuple):
            arguments[name] = tuple(value)  # the command line has only lists
    try:
        optimizer = factory(list(weights.items() if _takes_names(factory) else weights.values()), **arguments)
    except (IndexError, TypeError, ValueError) as error:
        hint = "optim=muon uses Adam for the others" if factory is torch.optim.Muon else "check its arguments"
        raise UserError(f"cannot build {config.label} for matrices and vectors ({one_line(error)}); {hint}") from error
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"{config.label} must give a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    _check_usable(optimizer, config.label)
    return optimizer


def _check_usable(optimizer: Optimizer, label: str) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    has_parts = any(isinstance(value, Optimizer | torch.Generator) for value in vars(optimizer).values())
    problems = {
        "computes the loss again through a closure, and nmt gives it none": closure
        and closure.default is closure.empty,
        "needs sparse gradients, and nmt's are dense": isinstance(optimizer, torch.optim.SparseAdam),
        "switches to other weights with eval(), which nmt does not call": hasattr(optimizer, "eval"),
    }
    if problem := next((text for text, applies in problems.items() if applies), None):
        raise UserError(f"{label} {problem}; choose another optimizer")
    if has_parts and not _saves_itself(optimizer):
        raise UserError(f"{label} holds an optimizer or a generator; save that in its state_dict and load_state_dict")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UserError(f"{label} has no lr in its param_groups for nmt's schedule to set; give it one with optim.lr")


def _saves_itself(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict


def _base_lr(config: CustomOptimizerConfig, optimizer: Optimizer) -> float:
    """The rate that optim.lr stands for. A factory may give some groups a multiple of it."""
    if config.lr is not None and _takes_lr(config._target_):
        return config.lr
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    default = getattr(optimizer, "defaults", {}).get("lr")
    return float(default) if default in rates else max(rates)


def _as_json(value: Any) -> Any:
    """A value that is the same in each process, and after a round trip through JSON."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    return value if isinstance(value, int | float | str | None) else describe(value)


class CustomOptimizer:
    """It gets all the model's parameters, as in a plain torch loop. Each rank has the whole of it, without ZeRO."""

    def __init__(self, config: CustomOptimizerConfig, model: nn.Module) -> None:
        self._label, self._names = config.label, [name for name, _ in model.named_parameters()]
        self._weights: list[Tensor] = list(model.parameters())
        self.optimizer = _build(config, dict(model.named_parameters()))
        self.check_coverage()
        base = _base_lr(config, self.optimizer)
        self.lr_scales = [float(group["lr"]) / base if base else 1.0 for group in self.optimizer.param_groups]
        self._seed, self._steps = torch.initial_seed(), 0  # ranks get their own seeds only later

    def check_coverage(self) -> None:
        covered = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        for name, weight in zip(self._names, self._weights, strict=True):
            if weight.requires_grad and weight not in covered:
                raise UserError(f"{self._label} leaves out {name}; give it every parameter that is not frozen")

    def step(self, is_distributed: bool) -> None:
        self._steps += 1
        with shared_rng(self._weights[0].device, hash((self._seed, self._steps))) if is_distributed else nullcontext():
            self.optimizer.step()
        if self._steps == 1:  # a state that cannot be saved should fail now, and not at the first checkpoint
            self.state_dict()

    @property
    def _groups(self) -> str:
        """A factory that takes names cannot be tried before the model is built, so a resumed run compares this."""
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        return f"{type(self.optimizer).__name__} with groups of {sizes} tensors"

    def state_dict(self) -> dict[str, Any]:
        encode = partial(encode_state, owner=self._label, weights=self._weights)
        state = dict(self.optimizer.state_dict())
        if "param_groups" in state:
            state["param_groups"] = [self._storable(group, _CHANGEABLE) for group in state["param_groups"]]
        attributes = {} if _saves_itself(self.optimizer) else self._storable(vars(self.optimizer), _TORCH_ATTRIBUTES)
        stored = {"names": self._names, "groups": self._groups, "steps": self._steps}
        return stored | {"state": encode(state), "attributes": encode(attributes)}

    def _storable(self, values: Mapping[str, Any], excluded: Sequence[str]) -> dict[str, Any]:
        """The others, such as functions and dtypes, are arguments, which a resumed run passes again."""
        kept = {}
        for name, value in values.items():
            if name not in excluded and not name.startswith("_optimizer_"):  # those are torch's hooks
                with suppress(UserError):
                    encode_state(value, self._label, self._weights)
                    kept[name] = value
        return kept

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if stored["names"] != self._names:
            raise RuntimeError("its parameters are in another order")
        if (groups := stored.get("groups", self._groups)) != self._groups:
            raise UserError(
                f"the run's optimizer was {groups}, and is now {self._groups}; undo that, or choose another out"
            )
        optimizer, device, self._steps = self.optimizer, self._weights[0].device, stored["steps"]
        state = decode_state(stored["state"], device, self._weights)
        if "param_groups" in state:
            pairs = zip(optimizer.state_dict()["param_groups"], state["param_groups"], strict=True)
            state["param_groups"] = [new | saved for new, saved in pairs]
        with _without_casts(optimizer):
            optimizer.load_state_dict(state)
        vars(optimizer).update(decode_state(stored["attributes"], device, self._weights))


@contextmanager
def _without_casts(optimizer: Optimizer) -> Iterator[None]:
    """torch's `load_state_dict` casts a weight's state to the weight's dtype, and garbles strings. Undo that."""
    loaded: dict[str, Any] = {}

    def undo(_: Optimizer) -> None:
        for group, saved in zip(optimizer.param_groups, loaded["param_groups"], strict=True):
            for weight, index in zip(group["params"], saved["params"], strict=True):
                if isinstance(state := loaded["state"].get(index), dict):
                    exact = {key: value for key, value in state.items() if key != "step"}  # torch places that itself
                    optimizer.state[weight].update(
                        tree_map_only(Tensor, partial(Tensor.to, device=weight.device), exact)
                    )

    if not hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):  # a wrapper may skip torch's constructor
        yield
        return
    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, state: loaded.update(state)),
        optimizer.register_load_state_dict_post_hook(undo, prepend=True),
    ):
        yield
