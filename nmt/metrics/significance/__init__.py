"""Significance tests: between two outputs over the test sentences, and between groups of runs over their seeds."""
