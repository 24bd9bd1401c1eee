"""Sequence-level knowledge distillation (Kim and Rush, 2016): a student trains on its teacher's translations."""
