"""The unit in which noise is made and subwords are sampled."""

from typing import NamedTuple

import numpy as np

from nmt.data.batch import TokenPairs


class Chunk(NamedTuple):
    """Work that gives the same result in any process."""

    rows: np.ndarray  # where the pairs are stored, or their originals, which tells their corpora
    pairs: TokenPairs
    seed: str

    def places(self, corpus: range) -> np.ndarray:
        """Where the pairs of the corpus with these rows stand in the chunk."""
        return np.flatnonzero((corpus.start <= self.rows) & (self.rows < corpus.stop))
