"""Users' own models: a class, named by `_target_`, and the keyword arguments that it is built with.

From a user's class to a name that can be stored, and back.
"""

import copy
import inspect
import json
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from nmt.errors import UserError, unknown
from nmt.log import log
from nmt.models.base_config import ModelConfig
from nmt.models.source_code import code_digest

_importing: ContextVar[str | None] = ContextVar("importing", default=None)


def name_of(model_class: type) -> str:
    """The name under which another process finds the class. There, a script is a module like any other."""
    module = model_class.__module__
    if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
        spec = sys.modules[module].__spec__
        module = spec.name if spec else Path(script).stem
    return f"{module}.{model_class.__qualname__}"


def is_findable(model_class: type) -> bool:
    """Not so for a class in a function or a notebook, or in a script that another module hides, as with test.py."""
    module = name_of(model_class).partition(".")[0]
    if "." in model_class.__qualname__ or module == "__main__":
        return False
    return model_class.__module__ != "__main__" or not PathFinder.find_spec(module, sys.path[1:])


def import_class(name: str) -> object:
    """Errors inside the user's file keep their traceback."""
    module_name, _, class_name = name.rpartition(".")
    own = getattr(sys.modules["__main__"], class_name, None)
    if isinstance(own, type) and name_of(own) == name:  # importing the running script would run it again
        return own
    if (here := str(Path.cwd())) not in sys.path:  # as for `python -m`, but last, so that it hides no package
        sys.path.append(here)
    advice = "it is named as module.Class, and module.py must be in the current folder, on PYTHONPATH, or installed"
    if not all(name.split(".")) or not module_name:
        raise UserError(f"cannot import the model class {name}: {advice}")
    token = _importing.set(module_name)
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"cannot import the model class {name}: {advice}") from None
    finally:
        _importing.reset(token)
    if not hasattr(module, class_name):
        raise UserError(f"{getattr(module, '__file__', module_name)} has no {class_name}; {advice}")
    return getattr(module, class_name)


def refuse_to_train_on_import() -> None:
    if module := _importing.get():
        raise UserError(
            f'importing {module} for its model class starts training; put that under `if __name__ == "__main__"`'
        )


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
        self._class, self.target = (None, _target_) if isinstance(_target_, str) else (_target_, name_of(_target_))
        self.arguments = {name: _as_stored(name, value) for name, value in arguments.items()}

    def settings(self) -> dict[str, Any]:
        return {TARGET_KEY: self.target, **self.arguments}

    def changed(self, **settings: Any) -> Self:
        return type(self)(**self.settings() | settings | {TARGET_KEY: self._class or self.target})

    def portable(self) -> Self:
        """With the class itself, since looking for it by name could run the user's script again."""
        config = copy.copy(self)
        config._class = self._load_class()
        return config

    def code_digest(self) -> str | None:
        return code_digest(self._load_class())

    def defaults(self) -> dict[str, Any]:
        """Those that come back from JSON as they went in."""
        parameters = list(inspect.signature(self._load_class()).parameters.values())[3:]
        return {one.name: one.default for one in parameters if isinstance(one.default, int | float | str | None)}

    def build(self, source: "Vocabulary", target: "Vocabulary", joint: bool) -> "Model":
        from nmt.models.layers.head import OutputHead

        self._check_arguments()
        model = self._load_class()(source, target, joint, **self.arguments)
        if not isinstance(getattr(model, "head", None), OutputHead):
            raise UserError(f"{self.target} has no output head; set self.head = nmt.SoftmaxHead(weight) in __init__")
        return model

    def check_before_training(self) -> None:
        self._check_arguments()
        if self._class and not is_findable(self._class):
            log.warning(
                f"Another process will not find this model's class as {self.target}. Define it at the top level of "
                "a file whose name no other module has."
            )

    def _check_arguments(self) -> None:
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

    def default_learning_rate(self) -> float:
        return 0.001

    def _load_class(self) -> type:
        from nmt.models.contract import Model

        found = self._class or import_class(self.target)
        if not (isinstance(found, type) and issubclass(found, Model)):
            raise UserError(f"{self.target} is not a subclass of nmt.Model")
        if inspect.isabstract(found):
            raise UserError(f"{self.target} must define {' and '.join(sorted(found.__abstractmethods__))}")
        return found


def _as_stored(name: str, value: Any) -> Any:
    """The value as it will come back from config.json, so that training and loading build the same model."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        raise UserError(
            f"model.{name} is saved as JSON, so it cannot be {value!r}; give a number, text or a list"
        ) from None
