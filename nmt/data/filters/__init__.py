"""Corpus filtering: the rules that `nmt-clean` applies, and that `nmt-train` tries on a sample."""
