"""Swivel, which factorizes a sharded co-occurrence matrix."""
