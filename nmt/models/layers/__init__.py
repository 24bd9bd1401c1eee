"""The layers that the architectures are built from."""
