"""The names that `import nmt` gives."""

import ast
import inspect

import nmt


def test_type_checkers_see_the_names_that_are_imported_lazily():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(nmt))) if isinstance(node, ast.ImportFrom)]
    declared = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert declared.pop("__version__") == "nmt.version"
    assert declared == {name: getattr(nmt, name).__module__ for name in nmt.__all__}
    assert dir(nmt) == nmt.__all__ and not hasattr(nmt, "Translater")
