"""Synthetic errors, which turn correct text into training pairs for GEC."""
