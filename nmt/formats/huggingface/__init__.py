"""Marian, T5 and BART checkpoints in the Hugging Face layout, read as settings and weights of our Transformer."""
