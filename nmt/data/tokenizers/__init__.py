"""Tokenizers: SentencePiece, a list of tokens for segmented text, and those imported with pretrained models."""
