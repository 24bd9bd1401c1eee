"""`nmt-clean`: streaming a corpus through the rules of `nmt.data.filters`, and optionally through a model."""
