"""Starting a run from stored weights: those of `init`, or word vectors."""
