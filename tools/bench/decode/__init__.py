"""Decoding speed."""
