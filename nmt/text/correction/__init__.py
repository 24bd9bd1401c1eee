"""Grammatical error correction: finding, classifying, filtering and applying edits."""
