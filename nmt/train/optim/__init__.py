"""Optimizers, the learning rate schedule, EMA and ZeRO."""
