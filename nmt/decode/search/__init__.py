"""Search algorithms and logits processors. They work with any model, and never check its architecture."""
