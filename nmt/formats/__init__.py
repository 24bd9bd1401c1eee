"""Stored models: our model folder and checkpoints, and Hugging Face checkpoints."""
