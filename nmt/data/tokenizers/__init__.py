"""Tokenizers: SentencePiece, and those imported with pretrained models."""
