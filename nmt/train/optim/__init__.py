"""Optimizers, the learning rate schedule, EMA and optimizer sharding."""
