"""Pre- and post-processing around the engine: lines become segments, and results become hypotheses."""
