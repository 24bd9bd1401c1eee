"""Glossaries: finding the source terms, and putting the target terms in place of the aligned words."""
