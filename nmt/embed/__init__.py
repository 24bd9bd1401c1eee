"""Word vectors from plain text, by skip-gram or Swivel. Start at `fit_vectors` in fit.py."""
