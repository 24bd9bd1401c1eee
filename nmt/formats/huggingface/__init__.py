"""Hugging Face checkpoints, read as a config and weights of our Transformer. Start at families.py."""
