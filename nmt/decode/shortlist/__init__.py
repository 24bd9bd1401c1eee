"""Lexical shortlists: learning them, and choosing the tokens. search/shortlist.py computes their logits."""
