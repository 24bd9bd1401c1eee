"""The hot primitives. Each has a plain reference beside its fast version."""
