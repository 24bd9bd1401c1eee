"""A run's folder: checkpoints, resuming, the best model and the record of its settings."""
