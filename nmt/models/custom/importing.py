"""From a user's class to a name that can be stored, and back."""

import sys
from contextvars import ContextVar
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

from nmt.errors import UserError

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


def reject_training_on_import() -> None:
    if module := _importing.get():
        raise UserError(
            f'importing {module} for its model class starts training; put that under `if __name__ == "__main__"`'
        )
