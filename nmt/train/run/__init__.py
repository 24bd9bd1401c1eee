"""A run's folder: resuming, early stopping, the best model, and the record of how the run was made."""
