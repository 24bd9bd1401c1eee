"""Benchmarks that cover both training and decoding."""
