"""The messages of a program, as PO, XLIFF and JSON files hold them: directives, line layout and accelerators."""
