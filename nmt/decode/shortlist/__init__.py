"""Lexical shortlists: learning, storing and choosing the tokens. search/shortlist.py computes their logits."""
