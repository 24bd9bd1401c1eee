"""The options under `optim`. Each config builds its optimizer. To add one, subclass and list it in OPTIMIZERS."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from nmt.errors import UserError, shorten, unknown
from nmt.models.base_config import ModelConfig
from nmt.models.custom.config import TARGET_KEY
from nmt.models.custom.importing import describe
from nmt.options import option

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.optim import Optimizer

    from nmt.models.contract import Model

Groups = list[dict[str, Any]]

_MIN_RMS = 0.01  # so that a tensor of zeros learns too


def _schedule_option(default: str) -> Any:
    doc = "Learning rate schedule after warm-up. linear reaches 0 at the end of the budget."
    return option(default, doc, choices=("linear", "inverse_sqrt", "constant"))


def _clip_option(default: float) -> Any:
    return option(default, "Clip the gradient to this norm. 0 is off.", low=0)


@dataclass(kw_only=True)
class OptimizerConfig:
    """What the training loop needs to know of any optimizer."""

    name: ClassVar[str]
    buffers: ClassVar[int]  # state tensors per weight
    is_bitwise_portable: ClassVar[bool] = True  # the step rounds the same on any device, so ranks cannot drift apart
    sharded_on: ClassVar[tuple[str, ...]] = ("cpu",)  # where to use ZeRO; on a GPU, Adam is faster than sending weights

    lr: float | None = option(None, "Peak learning rate. Unset: by model and width, and lower with init.", low=0)
    schedule: str = _schedule_option("linear")
    warmup_steps: int | None = option(None, "Warm-up steps. Unset: a fifth of the budget, at most 4,000.", low=0)
    clip_norm: float = _clip_option(1.0)

    @property
    def label(self) -> str:
        return self.name

    def group_lr(self, lr: "float | Tensor", group: dict[str, Any]) -> "float | Tensor":
        """Return a parameter group's learning rate for the next step, given that of the schedule."""
        return lr

    def log_values(self, group: dict[str, Any]) -> dict[str, float]:
        """Return the values to log for a parameter group's last step."""
        return {"lr": group["lr"]}


@dataclass(kw_only=True)
class BuiltInOptimizerConfig(OptimizerConfig, ABC):
    weight_decay: float = option(0.0, "Weight decay on matrices. Decoupled in Adam and Muon, else L2.", low=0)
    scale_parameter: bool = option(False, "Multiply each tensor's learning rate by its RMS, as Adafactor does.")

    def optimizer_for(self, model: "Model", weights: "list[Tensor]", dtype: "torch.dtype") -> "Optimizer":
        groups = self.param_groups(model, weights, dtype)
        if self.scale_parameter:
            groups = [group | {"params": [weight]} for group in groups for weight in group["params"]]
        return self.build(groups)

    def group_lr(self, lr: "float | Tensor", group: dict[str, Any]) -> "float | Tensor":
        if not self.scale_parameter:
            return lr
        (weight,) = group["params"]
        rms = (weight.detach().norm() / weight.numel() ** 0.5).clamp(min=_MIN_RMS)
        return lr * (rms.item() if isinstance(lr, float) else rms)  # a fused optimizer's rate stays on the device

    def param_groups(self, model: "Model", weights: "list[Tensor]", dtype: "torch.dtype") -> Groups:
        return [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": self.weight_decay},
            {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
        ]

    @abstractmethod
    def build(self, groups: Groups) -> "Optimizer":
        """The groups have their weight decay, and get their `lr` before each step."""

    @abstractmethod
    def default_learning_rate(self, model: ModelConfig) -> float: ...

    def fine_tuning_lr(self, model: ModelConfig, is_imported: bool) -> float:
        """The default with `init`. At its original learning rate, a model forgets most of what it learned."""
        return self.default_learning_rate(model) / 10


@dataclass(kw_only=True)
class AdamConfig(BuiltInOptimizerConfig):
    name: ClassVar[str] = "adam"
    buffers: ClassVar[int] = 2

    beta1: float = option(0.9, "Decay of Adam's first moment.", low=0, below=1)
    beta2: float = option(0.98, "Decay of Adam's second moment.", low=0, below=1)
    eps: float = option(1e-8, "Added to Adam's denominator.", low=0)

    def build(self, groups: Groups) -> "Optimizer":
        from torch.optim import AdamW  # imported late, so that configs load without torch

        return AdamW(groups, betas=(self.beta1, self.beta2), eps=self.eps, fused=True)

    def default_learning_rate(self, model: ModelConfig) -> float:
        return model.default_learning_rate()

    def fine_tuning_lr(self, model: ModelConfig, is_imported: bool) -> float:
        if not is_imported:
            return model.default_learning_rate() / 10
        # T5's weights are far larger than those of the other families, and Adam's steps do not scale with them.
        return model.default_learning_rate() / (4 if model.options().get("positions") == "relative" else 20)


@dataclass(kw_only=True)
class MuonConfig(AdamConfig):
    """Muon for the matrices of linear and recurrent layers, and Adam for the rest."""

    name: ClassVar[str] = "muon"
    is_bitwise_portable: ClassVar[bool] = False
    sharded_on: ClassVar[tuple[str, ...]] = ("cpu", "cuda")

    momentum: float = option(0.95, "Momentum of the matrices that Muon updates.", low=0, below=1)

    def param_groups(self, model: "Model", weights: "list[Tensor]", dtype: "torch.dtype") -> Groups:
        import torch

        muon_options = {"momentum": self.momentum, "dtype": dtype if dtype == torch.bfloat16 else torch.float32}
        matrices, vectors = super().param_groups(model, weights, dtype)
        hidden, weights = _hidden_matrices(model), matrices["params"]
        return [
            matrices | {"params": [weight for weight in weights if weight in hidden]} | muon_options,
            matrices | {"params": [weight for weight in weights if weight not in hidden]},
            vectors,
        ]

    def build(self, groups: Groups) -> "Optimizer":
        from nmt.train.optim.muon import Muon

        return Muon(groups, betas=(self.beta1, self.beta2), eps=self.eps, fused=True)

    def default_learning_rate(self, model: ModelConfig) -> float:
        return 2 * super().default_learning_rate(model)


@dataclass(kw_only=True)
class AutoConfig(AdamConfig):
    """A placeholder that the plan resolves to Muon or Adam."""

    name: ClassVar[str] = "auto"

    def resolve(self, is_muon: bool) -> AdamConfig:
        return (MuonConfig if is_muon else AdamConfig)(**asdict(self))


def _hidden_matrices(model: "Model") -> "set[Tensor]":
    """Return the matrices that map hidden states to hidden states, so not embeddings or the output layer."""
    from torch import nn

    def weights_of(*types: type) -> "set[Tensor]":
        return {w for module in model.modules() if isinstance(module, types) for w in module.parameters(recurse=False)}

    tables = weights_of(nn.Embedding) | set(model.head.parameters(recurse=False))
    hidden = weights_of(nn.Linear, nn.RNNBase, nn.MultiheadAttention) - tables
    return {weight for weight in hidden if weight.dim() == 2 and min(weight.shape) > 1}


@dataclass(kw_only=True)
class SGDConfig(BuiltInOptimizerConfig):
    name: ClassVar[str] = "sgd"
    buffers: ClassVar[int] = 1

    lr: float | None = option(None, "Peak learning rate. Unset: 1, or 0.1 with init.", low=0)
    momentum: float = option(0.9, "Momentum of SGD.", low=0, below=1)
    nesterov: bool = option(False, "Use Nesterov momentum.")

    def __post_init__(self) -> None:
        if self.nesterov and not self.momentum:
            raise UserError("optim.nesterov needs an optim.momentum above 0")

    def build(self, groups: Groups) -> "Optimizer":
        from torch.optim import SGD

        optimizer = SGD(groups, momentum=self.momentum, nesterov=self.nesterov, fused=True)
        if self.momentum:
            optimizer.register_step_pre_hook(_init_momentum_buffers)
        return optimizer

    def default_learning_rate(self, model: ModelConfig) -> float:
        return 1.0


def _init_momentum_buffers(optimizer: "Optimizer", *_: Any) -> None:
    """Fused SGD leaves them uninitialized if its first step is skipped, and fails if only some are missing."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = weight.detach().clone().zero_()


@dataclass(kw_only=True)
class YellowFinConfig(BuiltInOptimizerConfig):
    name: ClassVar[str] = "yellowfin"
    buffers: ClassVar[int] = 2
    sharded_on: ClassVar[tuple[str, ...]] = ()  # its tuner needs statistics of all the weights

    lr: float | None = option(None, "Multiplier on the tuned learning rate. Unset: 1, or 0.1 with init.", low=0)
    schedule: str = _schedule_option("constant")
    warmup_steps: int | None = option(0, "Warm-up steps, on top of YellowFin's own ten windows.", low=0)
    clip_norm: float = _clip_option(0.0)
    beta: float = option(0.999, "Decay of the running gradient statistics.", low=0, below=1)
    window: int = option(20, "Steps over which the curvature range is estimated.", low=1)
    nesterov: bool = option(False, "Use Nesterov momentum, which the tuner's analysis does not cover.")
    adaptive_clip: bool = option(True, "Clip the gradient to the largest recent norm.")

    def build(self, groups: Groups) -> "Optimizer":
        from nmt.train.optim.yellowfin import YellowFin

        return YellowFin(
            groups, beta=self.beta, window=self.window, nesterov=self.nesterov, adaptive_clip=self.adaptive_clip
        )

    def default_learning_rate(self, model: ModelConfig) -> float:
        return 1.0

    def log_values(self, group: dict[str, Any]) -> dict[str, float]:
        return {"lr": group["tuned_lr"], "momentum": group["momentum"]}


@dataclass(init=False, kw_only=True)
class CustomOptimizerConfig(OptimizerConfig):
    """`CustomOptimizerConfig(torch.optim.RAdam, betas=(0.9, 0.98))` builds `RAdam(parameters, betas=(0.9, 0.98))`.

    The class may also be a factory, or a name such as "module.Class". `schedule`, `warmup_steps` and `clip_norm` are
    nmt's. If the class has an argument of such a name, give it in the dict `arguments`.
    """

    name: ClassVar[str] = "custom"
    buffers: ClassVar[int] = 2  # a guess, for the memory check
    is_bitwise_portable: ClassVar[bool] = False
    sharded_on: ClassVar[tuple[str, ...]] = ()  # its step may need statistics of all the weights
    OWN_OPTIONS: ClassVar[tuple[str, ...]] = ("lr", "schedule", "warmup_steps", "clip_norm")

    weight_decay: float | None = option(None, "The class's argument of that name. Unset: its own default.", low=0)
    _target_: Any
    arguments: dict[str, Any]
    fixed_options: dict[str, Any] = field(init=False, compare=False, repr=False)  # what a resumed run must match

    def __init__(self, _target_: Any, *, arguments: dict[str, Any] | None = None, **options: Any) -> None:
        if not (callable(_target_) or (isinstance(_target_, str) and _target_.isprintable())):
            raise UserError(f"optim.{TARGET_KEY} must be a class, or its name as module.Class, not {_target_!r}")
        arguments = dict(arguments or {})
        if isinstance(_target_, partial) and not _target_.args:  # so that run.yaml can name the class
            _target_, arguments = _target_.func, _target_.keywords | arguments
        options = {name: arguments.pop(name) for name in ("lr", "weight_decay") if name in arguments} | options
        self.weight_decay = options.pop("weight_decay", None)
        super().__init__(**{name: options.pop(name) for name in self.OWN_OPTIONS if name in options})
        self._target_, self.arguments, self.fixed_options = _target_, arguments | options, {}

    @property
    def label(self) -> str:
        return self._target_ if isinstance(self._target_, str) else describe(self._target_)

    def options(self) -> dict[str, Any]:
        """The arguments that would make this config again."""
        own = {name: getattr(self, name) for name in (*self.OWN_OPTIONS, "weight_decay")}
        clashes = self.arguments.keys() & own.keys()
        return {TARGET_KEY: self.label, **own, **({"arguments": self.arguments} if clashes else self.arguments)}


OPTIMIZERS: dict[str, type[BuiltInOptimizerConfig]] = {
    cls.name: cls for cls in (AutoConfig, AdamConfig, MuonConfig, SGDConfig, YellowFinConfig)
}


def as_optimizer_config(optim: Any) -> OptimizerConfig:
    """Accept a config, a built-in optimizer's name, or a class, its dotted name or a factory."""
    if isinstance(optim, OptimizerConfig):
        return optim
    if isinstance(optim, str) and "." not in optim:
        if optim not in OPTIMIZERS:
            raise unknown("optim", optim, OPTIMIZERS)
        return OPTIMIZERS[optim]()
    if hasattr(optim, "param_groups") and not isinstance(optim, type):
        raise UserError(f"nmt builds the model and its optimizer, so give the class {type(optim).__name__} as optim")
    is_config_class = isinstance(optim, type) and issubclass(optim, OptimizerConfig)
    if is_config_class or not (callable(optim) or isinstance(optim, str)):
        raise UserError(
            f"optim must be a name, a config such as nmt.AdamConfig(), or an optimizer's class, not {shorten(optim)}"
        )
    return CustomOptimizerConfig(optim)
