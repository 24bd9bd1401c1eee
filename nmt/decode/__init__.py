"""Decoding.

To follow a line from input to output, read `translate_window` in processing/lines.py.
To add a logits processor, see search/logits_processors.py.
"""
