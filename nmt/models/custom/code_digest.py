"""A digest of a custom model's code: its class, and all the user's code that the class refers to by name.

The rest of its file is ignored, because it may be the training script. So are comments, docstrings and formatting.
"""

import ast
import hashlib
import inspect
import symtable
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def code_digest(model_class: type) -> str | None:
    """None if there is no source file, as in a notebook."""
    if not (root_module := sys.modules.get(model_class.__module__)):
        return None
    code = _ReachableCode(root_module)
    for node in ast.walk(code.tree(root_module)):
        if isinstance(node, ast.ClassDef) and node.name == model_class.__name__:
            code.add(root_module, node)
    text = "\n".join(sorted([*code.imports, *(repr(_syntax(statement)) for statement in code.statements)]))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


class _ReachableCode:
    def __init__(self, root_module: ModuleType) -> None:
        self.statements: set[ast.AST] = set()
        self.imports: set[str] = set()  # aliases, as in `from torch import tanh as activation`
        self._package = root_module.__name__.partition(".")[0]
        self._trees: dict[ModuleType, ast.Module] = {}
        self._followed: set[tuple[ModuleType, str, frozenset[str]]] = set()

    def tree(self, module: ModuleType) -> ast.Module:
        if module not in self._trees:
            try:
                self._trees[module] = ast.parse(inspect.getsource(module))
            except (OSError, SyntaxError, TypeError):
                self._trees[module] = ast.parse("")
        return self._trees[module]

    def add(self, module: ModuleType, statement: ast.AST) -> None:
        if statement not in self.statements:
            self.statements.add(statement)
            attributes = frozenset(node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute))
            for name in _global_names(symtable.symtable(ast.unparse(statement), "", "exec")):
                self._follow(module, name, attributes)

    def _follow(self, module: ModuleType | None, name: str, attributes: frozenset[str]) -> None:
        """Add the statements that define `name` in `module`. If `name` is a module, follow `attributes` into it."""
        if not module or (module, name, attributes) in self._followed or not self._is_user_code(module):
            return
        self._followed.add((module, name, attributes))
        if isinstance(value := vars(module).get(name), ModuleType):
            self.imports.add(f"{name} {value.__name__.rpartition('.')[2]}")
            for attribute in attributes:
                self._follow(value, attribute, attributes)
            return
        for statement, conditions in _top_level(self.tree(module)):
            aliases = statement.names if isinstance(statement, ast.ImportFrom) else []
            imported = [alias.name for alias in aliases if (alias.asname or alias.name) in (name, "*")]
            for original in (name if entry == "*" else entry for entry in imported):
                self.imports |= {f"{name} {original}"} if original != name else set()
                self._follow(_origin(statement, module), original, attributes)
            if is_defined := _defines(statement, name):
                self.add(module, statement)
            for condition in conditions if is_defined or imported else ():
                self.add(module, condition)

    def _is_user_code(self, module: ModuleType) -> bool:
        """True for the class's own package, wherever it is installed. False for nmt and other libraries."""
        package, file = module.__name__.partition(".")[0], Path(getattr(module, "__file__", None) or "")
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        is_library = is_installed or package == "nmt" or file.is_relative_to(sysconfig.get_path("stdlib"))
        return package == self._package or not is_library


def _top_level(node: ast.AST, conditions: tuple[ast.expr, ...] = ()) -> Iterator[tuple[ast.AST, tuple[ast.expr, ...]]]:
    """The statements that run on import, each with the tests of the `if`s around it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If):
            if "__name__" not in ast.unparse(child.test):
                yield from _top_level(child, (*conditions, child.test))
        elif isinstance(child, ast.Try | ast.ExceptHandler):
            yield from _top_level(child, conditions)
        elif isinstance(child, ast.stmt):
            yield child, conditions


def _origin(statement: Any, module: ModuleType) -> ModuleType | None:
    """The module that a `from` statement imported, or None if it failed or did not run."""
    try:
        return sys.modules.get(resolve_name("." * statement.level + (statement.module or ""), module.__package__))
    except ImportError:
        return None


def _defines(statement: ast.AST, name: str) -> bool:
    if isinstance(statement, _DEFINITIONS):
        return statement.name == name
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return any(isinstance(node, ast.Name) and node.id == name for target in targets for node in ast.walk(target))
    return False


def _global_names(scope: symtable.SymbolTable) -> set[str]:
    is_class = isinstance(scope, symtable.Class)  # a class body may read a global that it then assigns
    names = {s.get_name() for s in scope.get_symbols() if s.is_referenced() and (is_class or s.is_global())}
    return names.union(*map(_global_names, scope.get_children()))


def _syntax(node: Any) -> Any:
    """The AST as nested lists, without docstrings, and without empty fields, which vary between Python versions."""
    if isinstance(node, list):
        return [_syntax(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if not isinstance(node, ast.AST):
        return node
    fields = [(key, _syntax(value)) for key, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, fields
