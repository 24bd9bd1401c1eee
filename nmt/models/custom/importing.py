"""Store a user's class or function by name, and import it again."""

import sys
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from nmt.errors import UserError

_importing: ContextVar[tuple[str, str] | None] = ContextVar("importing", default=None)


def qualified_name(definition: Any) -> str:
    """The name by which another process imports a class or function. A script is named as a module, not __main__."""
    module = definition.__module__
    if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
        spec = sys.modules[module].__spec__
        module = spec.name if spec else Path(script).stem
    return f"{module}.{definition.__qualname__}"


def describe(value: Any) -> str:
    """The name of a class or function. Any other object gets a description that cannot be imported."""
    if isinstance(value, partial):
        return f"functools.partial({describe(value.func)})"
    if getattr(value, "__module__", None) and hasattr(value, "__qualname__"):
        return qualified_name(value) + "(...)" * hasattr(value, "__func__")  # a method needs its object
    return f"{qualified_name(type(value))}(...)"


def is_importable(model_class: type) -> bool:
    """False for a class in a function or a notebook, or in a script that another module shadows, such as test.py."""
    module = qualified_name(model_class).partition(".")[0]
    if "." in model_class.__qualname__ or module == "__main__":
        return False
    return model_class.__module__ != "__main__" or not PathFinder.find_spec(module, sys.path[1:])


def import_class(name: str) -> object:
    return import_object(name, "model class")


def import_object(name: str, kind: str) -> object:
    """Import "module.Class" or "module.function". Errors inside the user's file keep their traceback."""
    if "<" in name or "(" in name:
        raise UserError(f"cannot import the {kind} {name}: it has no name in a module, so pass it in Python")
    module_name, _, class_name = name.rpartition(".")
    in_main = getattr(sys.modules["__main__"], class_name, None)
    if callable(in_main) and describe(in_main) == name:  # importing the running script would run it again
        return in_main
    if (cwd := str(Path.cwd())) not in sys.path:  # as for `python -m`, but last, so that it shadows no package
        sys.path.append(cwd)
    form = "module.function" if kind == "metric" else "module.Class"
    hint = f"it is named as {form}, and module.py must be in the current folder, on PYTHONPATH, or installed"
    if not all(name.split(".")) or not module_name:
        raise UserError(f"cannot import the {kind} {name}: {hint}")
    token = _importing.set((module_name, kind))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"cannot import the {kind} {name}: {hint}") from None
    finally:
        _importing.reset(token)
    if not hasattr(module, class_name):
        raise UserError(f"{getattr(module, '__file__', module_name)} has no {class_name}; {hint}")
    return getattr(module, class_name)


def reject_training_on_import() -> None:
    if importing := _importing.get():
        module, kind = importing
        raise UserError(
            f'importing {module} for its {kind} starts training; put that under `if __name__ == "__main__"`'
        )
