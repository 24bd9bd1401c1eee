"""Output quality."""
