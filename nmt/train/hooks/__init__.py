"""A user's code in the training loop: callbacks, and a validation metric."""
