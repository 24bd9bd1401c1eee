"""The model interface, the built-in architectures, and their configs."""
