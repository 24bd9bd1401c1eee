"""Store a user's model class by name, and import it again."""

import sys
from contextvars import ContextVar
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

from nmt.errors import UserError

_importing: ContextVar[str | None] = ContextVar("importing", default=None)


def qualified_name(model_class: type) -> str:
    """The name by which another process imports the class. A script is named as a module, not as __main__."""
    module = model_class.__module__
    if module == "__main__" and (script := getattr(sys.modules[module], "__file__", None)):
        spec = sys.modules[module].__spec__
        module = spec.name if spec else Path(script).stem
    return f"{module}.{model_class.__qualname__}"


def is_importable(model_class: type) -> bool:
    """False for a class in a function or a notebook, or in a script that another module shadows, such as test.py."""
    module = qualified_name(model_class).partition(".")[0]
    if "." in model_class.__qualname__ or module == "__main__":
        return False
    return model_class.__module__ != "__main__" or not PathFinder.find_spec(module, sys.path[1:])


def import_class(name: str) -> object:
    """Import "module.Class". Errors inside the user's file keep their traceback."""
    module_name, _, class_name = name.rpartition(".")
    in_main = getattr(sys.modules["__main__"], class_name, None)
    if isinstance(in_main, type) and qualified_name(in_main) == name:  # importing the running script would run it again
        return in_main
    if (cwd := str(Path.cwd())) not in sys.path:  # as for `python -m`, but last, so that it shadows no package
        sys.path.append(cwd)
    hint = "it is named as module.Class, and module.py must be in the current folder, on PYTHONPATH, or installed"
    if not all(name.split(".")) or not module_name:
        raise UserError(f"cannot import the model class {name}: {hint}")
    token = _importing.set(module_name)
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"cannot import the model class {name}: {hint}") from None
    finally:
        _importing.reset(token)
    if not hasattr(module, class_name):
        raise UserError(f"{getattr(module, '__file__', module_name)} has no {class_name}; {hint}")
    return getattr(module, class_name)


def reject_training_on_import() -> None:
    if module := _importing.get():
        raise UserError(
            f'importing {module} for its model class starts training; put that under `if __name__ == "__main__"`'
        )
