"""A module for each format. Its `parse(text, target_lang)` returns a `Document`."""
