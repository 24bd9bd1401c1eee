"""Scripts for developing nmt. They are not installed with it."""
