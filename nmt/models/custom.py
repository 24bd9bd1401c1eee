"""Users' own models: a class, named by `_target_`, and the keyword arguments that it is built with."""

import inspect
import json
import pkgutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from nmt.errors import UserError, unknown
from nmt.models.base_config import ModelConfig

if TYPE_CHECKING:
    from nmt.data.tokenizer import Vocabulary
    from nmt.models.contract import Model

TARGET_KEY = "_target_"


@dataclass(init=False)
class CustomConfig(ModelConfig):
    """`CustomConfig(MyModel, slots=8)` builds `MyModel(source, target, joint, slots=8)`.

    The class may also be given by name, as "module.Class". Nothing is imported until the model is needed.
    """

    architecture: ClassVar[str] = "custom"

    target: str
    arguments: dict[str, Any]
    _class: type | None = field(compare=False, repr=False)

    def __init__(self, _target_: type | str, **arguments: Any) -> None:
        if not isinstance(_target_, type | str):
            raise UserError(f"model.{TARGET_KEY} must be a class, or its name as module.Class, not {_target_!r}")
        self._class, self.target = (None, _target_) if isinstance(_target_, str) else (_target_, _name_of(_target_))
        self.arguments = {name: _as_stored(name, value) for name, value in arguments.items()}

    def settings(self) -> dict[str, Any]:
        return {TARGET_KEY: self.target, **self.arguments}

    def changed(self, **settings: Any) -> Self:
        return type(self)(**self.settings() | settings | {TARGET_KEY: self._class or self.target})

    def completed(self) -> Self:
        """The class's defaults are stored too, so that a saved model outlives a change to them."""
        signature = inspect.signature(self._load_class())
        parameters = list(signature.parameters.values())[3:]
        is_open = any(one.kind is one.VAR_KEYWORD for one in parameters)
        if not is_open and (strange := self.arguments.keys() - {one.name for one in parameters}):
            known = [f"model.{name}" for name in (TARGET_KEY, *(one.name for one in parameters))]
            raise unknown("key", f"model.{min(strange)}", known)
        try:
            signature.bind("source", "target", "joint", **self.arguments)
        except TypeError as error:
            raise UserError(f"cannot call {self.target}(source, target, joint, **settings): {error}") from None
        defaults = {one.name: one.default for one in parameters if isinstance(one.default, int | float | str | None)}
        return self.changed(**defaults | self.arguments)

    def build(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        from nmt.models.head import OutputHead

        model = self._load_class()(source, target, joint, **self.completed().arguments)
        if not isinstance(getattr(model, "head", None), OutputHead):
            raise UserError(f"{self.target} has no output head; set self.head = nmt.SoftmaxHead(weight) in __init__")
        return model

    def default_learning_rate(self) -> float:
        return 0.001

    def _load_class(self) -> type:
        from nmt.models.contract import Model

        found = self._class or _import(self.target)
        if not (isinstance(found, type) and issubclass(found, Model)):
            raise UserError(f"{self.target} is not a subclass of nmt.Model")
        if inspect.isabstract(found):
            raise UserError(f"{self.target} must define {' and '.join(sorted(found.__abstractmethods__))}")
        return found


def _name_of(model_class: type) -> str:
    """The name under which another process finds the class. There, a script is a module like any other."""
    module = model_class.__module__
    if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
        spec = sys.modules[module].__spec__
        module = spec.name if spec else Path(script).stem
    return f"{module}.{model_class.__qualname__}"


def _import(name: str) -> object:
    own = getattr(sys.modules["__main__"], name.rpartition(".")[2], None)
    if isinstance(own, type) and _name_of(own) == name:  # importing the running script would run it again
        return own
    if (here := str(Path.cwd())) not in sys.path:  # as for `python -m`, but last, so that it hides no package
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import the model class {name}: {error}; it is named as module.Class, and module.py must be in "
            "the current folder, on PYTHONPATH, or installed"
        ) from None


def _as_stored(name: str, value: Any) -> Any:
    """The value as it will come back from config.json, so that training and loading build the same model."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        raise UserError(
            f"model.{name} is saved as JSON, so it cannot be {value!r}; give a number, text or a list"
        ) from None
