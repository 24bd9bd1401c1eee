"""Inline tags: they are taken out of a sentence before the model reads it, and put back into its translation."""
