"""Looking inside a loaded model: its modules, its tokenizer and its attention weights."""
