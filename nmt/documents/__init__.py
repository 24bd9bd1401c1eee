"""Translating documents: a file becomes text units, and their translations a file."""
