"""The config of a user's own model: a class, named by `_target_`, and its keyword arguments."""

import copy
import inspect
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from nmt.errors import UserError, unknown
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.custom.code_digest import code_digest
from nmt.models.custom.importing import import_class, is_importable, qualified_name

if TYPE_CHECKING:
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
    is_thread_safe: ClassVar[bool] = False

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

    def defaults(self) -> dict[str, Any]:
        """The constructor's defaults that survive a JSON round trip."""
        parameters = list(inspect.signature(self._load_class()).parameters.values())[3:]
        return {arg.name: arg.default for arg in parameters if isinstance(arg.default, int | float | str | None)}

    def instantiate(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        from nmt.models.layers.head import OutputHead

        self._check_arguments()
        model = self._load_class()(source, target, joint, **self.arguments)
        if not isinstance(getattr(model, "head", None), OutputHead):
            raise UserError(f"{self.target} has no output head; set self.head = nmt.SoftmaxHead(weight) in __init__")
        return model

    def check_before_training(self) -> None:
        self._check_arguments()
        if self._class and not is_importable(self._class):
            log.warning(
                f"Another process will not find this model's class as {self.target}. Define it at the top level of "
                "a file whose name no other module has."
            )

    def _check_arguments(self) -> None:
        signature = inspect.signature(self._load_class())
        parameters = list(signature.parameters.values())[3:]
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if not takes_kwargs and (unexpected := self.arguments.keys() - {parameter.name for parameter in parameters}):
            known = [f"model.{name}" for name in (TARGET_KEY, *(parameter.name for parameter in parameters))]
            raise unknown("option", f"model.{min(unexpected)}", known)
        try:
            signature.bind("source", "target", "joint", **self.arguments)
        except TypeError as error:
            raise UserError(f"cannot call {self.target}(source, target, joint, **options): {error}") from None

    def default_learning_rate(self) -> float:
        return 0.001

    def _load_class(self) -> type:
        from nmt.models.contract import Model

        cls = self._class or import_class(self.target)
        if not (isinstance(cls, type) and issubclass(cls, Model)):
            raise UserError(f"{self.target} is not a subclass of nmt.Model")
        if inspect.isabstract(cls):
            raise UserError(f"{self.target} must define {' and '.join(sorted(cls.__abstractmethods__))}")
        return cls


def _json_round_trip(name: str, value: Any) -> Any:
    """Return the value as config.json will give it back, so that training and loading build the same model."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        message = f"model.{name} is saved as JSON, so it cannot be {value!r}; give a number, text or a list"
        raise UserError(message) from None
