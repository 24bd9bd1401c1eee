"""Skip-gram with negative sampling (word2vec)."""
