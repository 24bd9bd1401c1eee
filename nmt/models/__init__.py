"""The model contract, the architectures, and the model folder on disk."""
