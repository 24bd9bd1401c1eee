"""Decoding. To follow a line from input to output, start at `translate_window` in processing/lines.py."""
