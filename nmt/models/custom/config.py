"""The config of a user's own model: a class, named by `_target_`, and its keyword arguments."""

import copy
import inspect
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from nmt.errors import UserError, unknown
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.config import BUILT_IN, TransformerConfig, load_preset
from nmt.models.custom.code_digest import code_digest
from nmt.models.custom.importing import import_class, is_importable, qualified_name
from nmt.models.custom.subclass_options import named_options, takes_any_option, transformer_config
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
        arguments = self._constructor_arguments()
        try:
            config = transformer_config(self._load_class(), arguments)
        except TypeError as error:
            raise UserError(f"{self.target} does not take these options: {error}") from error
        own, built = self.own_parameters(), config.options()
        if ignored := [key for key in arguments if key not in own and built[key] != arguments[key]]:
            raise UserError(f"{self.target} sets model.{ignored[0]} itself, so it cannot be {arguments[ignored[0]]}")
        return config

    @property
    def extends_transformer(self) -> bool:
        from nmt.models.transformer import Transformer

        return issubclass(self._load_class(), Transformer)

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
        return named_options(ancestors if self.extends_transformer else [cls])

    def implied_options(self) -> dict[str, Any]:
        """The Transformer's options that a subclass has if it gets only its own."""
        if not self.extends_transformer:
            return {}
        cls, named = self._load_class(), self.own_parameters()
        self._check_call(own := {key: value for key, value in self.arguments.items() if key in named})
        return {key: value for key, value in transformer_config(cls, own).options().items() if key not in named}

    def defaults(self) -> dict[str, Any]:
        """The constructor's defaults that survive a JSON round trip."""
        own = self.own_parameters().items()
        return self.implied_options() | {
            key: value for key, value in own if isinstance(value, int | float | str | None)
        }

    def instantiate(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        return self._load_class()(source, target, joint, **self._constructor_arguments())

    def check_before_training(self) -> None:
        self._constructor_arguments()
        if isinstance(base := self.base, TransformerConfig):
            check_options(base, "model.")
            base.check_before_training()
        if self._class and not is_importable(self._class):
            log.warning(
                f"Another process will not find this model's class as {self.target}. Define it at the top level of "
                "a file whose name no other module has."
            )

    def _constructor_arguments(self) -> dict[str, Any]:
        """Implied options are left out, since a subclass that sets one itself could not take it again."""
        implied, takes_any = self.implied_options(), takes_any_option(self._load_class())
        known = implied | self.own_parameters()
        if (implied or not takes_any) and (unexpected := self.arguments.keys() - known):
            raise unknown("option", f"model.{min(unexpected)}", [f"model.{name}" for name in (TARGET_KEY, *known)])
        arguments = {key: value for key, value in self.arguments.items() if (key, value) not in implied.items()}
        if not takes_any and (refused := [key for key in arguments if key in implied]):
            raise UserError(f"{self.target} cannot get model.{refused[0]}; let it take **options, and pass them on")
        self._check_call(arguments)
        return arguments

    def _check_call(self, arguments: dict[str, Any]) -> None:
        try:
            inspect.signature(self._load_class()).bind("source", "target", "joint", **arguments)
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


def _json_round_trip(name: str, value: Any) -> Any:
    """Return the value as config.json will give it back, so that training and loading build the same model."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        message = f"model.{name} is saved as JSON, so it cannot be {value!r}; give a number, text or a list"
        raise UserError(message) from None
