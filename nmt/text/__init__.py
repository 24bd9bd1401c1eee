"""Pre- and post-processing: what happens to a line before the tokenizer, and to its translation after it."""
