"""Word vectors from plain text, by skip-gram or Swivel."""
