"""Metrics for translation and correction, for nmt-score, `nmt.score` and validation.

To add one, subclass `Metric` (base.py) and list it in `METRICS` (config.py), then run `make docs`.
"""
