"""The config of a user's own model: a class, named by `_target_`, and its keyword arguments."""

import copy
import inspect
import json
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from nmt.errors import UserError, unknown
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.config import BUILT_IN, TransformerConfig, load_preset
from nmt.models.custom.code_digest import code_digest
from nmt.models.custom.importing import import_class, is_importable, qualified_name
from nmt.options import check_options

if TYPE_CHECKING:
    import torch

    from nmt.data.tokenizers.vocabulary import Vocabulary
    from nmt.models.contract import Model

TARGET_KEY = "_target_"


@dataclass(init=False)
class CustomConfig(ModelConfig):
    """`CustomConfig(MyModel, slots=8)` builds `MyModel(source, target, joint, slots=8)`.

    The class may also be given by name, as "module.Class". Nothing is imported until the model is needed.
    """

    architecture: ClassVar[str] = "custom"
    uses_every_parameter: ClassVar[bool] = False

    target: str
    arguments: dict[str, Any]
    _class: type | None = field(compare=False, repr=False)

    def __init__(self, _target_: type | str, **arguments: Any) -> None:
        if not (isinstance(_target_, type) or (isinstance(_target_, str) and _target_.isprintable())):
            raise UserError(f"model.{TARGET_KEY} must be a class, or its name as module.Class, not {_target_!r}")
        self._class = None if isinstance(_target_, str) else _target_
        self.target = _target_ if isinstance(_target_, str) else qualified_name(_target_)
        self.arguments = {name: _json_round_trip(name, value) for name, value in arguments.items()}

    def options(self) -> dict[str, Any]:
        return {TARGET_KEY: self.target, **self.arguments}

    def replace(self, **options: Any) -> Self:
        return type(self)(**self.options() | options | {TARGET_KEY: self._class or self.target})

    def picklable(self) -> Self:
        """Include the class itself, because importing it by name could run the user's script again."""
        config = copy.copy(self)
        config._class = self._load_class()
        return config

    def code_digest(self) -> str | None:
        return code_digest(self._load_class())

    @property
    def base(self) -> ModelConfig:
        if not self.extends_transformer:
            return self
        options = self.defaults() | self.arguments
        return TransformerConfig(**{spec.name: options[spec.name] for spec in fields(TransformerConfig)})

    @property
    def extends_transformer(self) -> bool:
        """Whether the class is a Transformer that takes `**options`, and so has the options of `TransformerConfig`."""
        from nmt.models.transformer import Transformer

        return issubclass(cls := self._load_class(), Transformer) and _takes_any_option(cls)

    @property
    def position_limit(self) -> int | None:
        return self.base.position_limit if self.extends_transformer else None

    def usable_dtype(self, dtype: "torch.dtype") -> "torch.dtype":
        return self.base.usable_dtype(dtype) if self.extends_transformer else dtype

    def default_learning_rate(self) -> float:
        return self.base.default_learning_rate() if self.extends_transformer else 0.001

    def own_parameters(self) -> dict[str, Any]:
        """The options that the user's constructors name, with their defaults."""
        cls = self._load_class()
        ancestors = [one for one in cls.__mro__ if not one.__module__.startswith(("nmt.", "torch.", "abc", "builtins"))]
        found: dict[str, Any] = {}
        for one in ancestors if self.extends_transformer else [cls]:
            parameters = inspect.signature(one).parameters.values()
            positional = [arg for arg in parameters if arg.kind in (arg.POSITIONAL_ONLY, arg.POSITIONAL_OR_KEYWORD)]
            named = [*positional[3:], *(arg for arg in parameters if arg.kind is arg.KEYWORD_ONLY)]
            found = {arg.name: arg.default for arg in named} | found
            if not _takes_any_option(one):
                break
        return found

    def defaults(self) -> dict[str, Any]:
        """The constructor's defaults that survive a JSON round trip."""
        own = {
            key: value for key, value in self.own_parameters().items() if isinstance(value, int | float | str | None)
        }
        return (TransformerConfig().options() if self.extends_transformer else {}) | own

    def instantiate(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        """The Transformer's defaults are left out, so that a subclass can set an option itself, such as `copy=True`."""
        self._check_arguments()
        implied, own = TransformerConfig().options() if self.extends_transformer else {}, self.own_parameters()
        given = {
            key: value for key, value in self.arguments.items() if key in own or (key, value) not in implied.items()
        }
        return self._load_class()(source, target, joint, **given)

    def check_before_training(self) -> None:
        self._check_arguments()
        if isinstance(base := self.base, TransformerConfig):
            check_options(base, "model.")
            base.check_before_training()
        if self._class and not is_importable(self._class):
            log.warning(
                f"Another process will not find this model's class as {self.target}. Define it at the top level of "
                "a file whose name no other module has."
            )

    def _check_arguments(self) -> None:
        cls, known = self._load_class(), self.defaults() | self.own_parameters()
        if (self.extends_transformer or not _takes_any_option(cls)) and (unexpected := self.arguments.keys() - known):
            raise unknown("option", f"model.{min(unexpected)}", [f"model.{name}" for name in (TARGET_KEY, *known)])
        try:
            inspect.signature(cls).bind("source", "target", "joint", **self.arguments)
        except TypeError as error:
            raise UserError(f"cannot call {self.target}(source, target, joint, **options): {error}") from None

    def _load_class(self) -> type:
        from nmt.models.contract import Model

        cls = self._class or import_class(self.target)
        if not (isinstance(cls, type) and issubclass(cls, Model)):
            raise UserError(f"{self.target} is not a subclass of nmt.Model")
        if inspect.isabstract(cls):
            raise UserError(f"{self.target} must define {' and '.join(sorted(cls.__abstractmethods__))}")
        return cls


ARCHITECTURES = BUILT_IN | {CustomConfig.architecture: CustomConfig}


def as_config(model: Any) -> ModelConfig:
    """Accept a preset's name, a user's class or its dotted name, or a config."""
    if isinstance(model, str):
        return CustomConfig(model) if "." in model else load_preset(model)
    if isinstance(model, type):
        return CustomConfig(model)
    if not isinstance(model, ModelConfig):
        raise UserError(f"model must be a preset's name, a config or a model's class, not a {type(model).__name__}")
    return model


def _takes_any_option(cls: type) -> bool:
    return any(arg.kind is arg.VAR_KEYWORD for arg in inspect.signature(cls).parameters.values())


def _json_round_trip(name: str, value: Any) -> Any:
    """Return the value as config.json will give it back, so that training and loading build the same model."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        message = f"model.{name} is saved as JSON, so it cannot be {value!r}; give a number, text or a list"
        raise UserError(message) from None
