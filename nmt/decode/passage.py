"""From a window of lines to batches for the search, and from what it finds back to text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from nmt.data.buckets import cut_batches
from nmt.data.store import Sentences
from nmt.decode.config import SearchConfig
from nmt.decode.replica import Found, Task
from nmt.decode.search import normalise
from nmt.decode.segments import join_pieces, split_line
from nmt.errors import UserError
from nmt.models.folder import ModelSpec

# The most sentences and hypotheses in a batch. A single core gains nothing from more, and small ones share out evenly.
_BATCH_FOR_A_CORE, _BATCH_FOR_A_DEVICE = (128, 256), (1024, 1024)


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the summed log-probability over length ** length_penalty, with EOS counted in both
    tokens: tuple[int, ...]  # target ids, without EOS


class Passage:
    """Its batches do not depend on how many workers there are, and so neither do its translations."""

    def __init__(self, lines: Sequence[str], spec: ModelSpec, config: SearchConfig, device_type: str) -> None:
        self._spec, self._config = spec, config
        encoded = self._encode(lines)
        self._piece_counts, pieces = [len(line) for line in encoded], list(chain.from_iterable(encoded))
        lengths = np.array([len(ids) + 1 for ids in pieces], dtype=np.int64)
        order = np.argsort(lengths, kind="stable")
        is_for_a_core = device_type == "cpu" and spec.config.is_thread_safe
        sentences, hypotheses = _BATCH_FOR_A_CORE if is_for_a_core else _BATCH_FOR_A_DEVICE
        most_rows = config.batch_size or max(min(sentences, hypotheses // config.beam), 1)
        # The longest go first, so that the workers end together.
        self._batches = [rows.tolist() for rows in cut_batches(order, lengths[order], config.batch_tokens, most_rows)]
        self._batches.sort(key=lambda rows: -lengths[rows].sum())
        vocabulary = spec.tokenizers.source.vocabulary
        self.tasks = [
            Task(Sentences.from_ids([pieces[row] for row in rows], vocabulary), config) for rows in self._batches
        ]

    def hypotheses(self, results: Sequence[Found]) -> list[list[Hypothesis]]:
        """Each line's, from each task's result."""
        by_row = dict(zip(chain.from_iterable(self._batches), chain.from_iterable(results), strict=True))
        if not all(by_row.values()):
            raise UserError("the model gives scores that are not finite; try precision=fp32, or an earlier model")
        found = (by_row[row] for row in range(len(by_row)))
        return [self._assemble(list(islice(found, count))) for count in self._piece_counts]

    def _encode(self, lines: Sequence[str]) -> list[list[list[int]]]:
        """The token ids of each line's pieces: none for a blank line, several for a long one."""
        prefix, encode = self._config.source_prefix, self._spec.tokenizers.source.encode
        limit = (self._config.max_input_length or self._spec.max_input_length) + len(encode([prefix.rstrip()])[0])

        def fits(text: str) -> bool:
            return len(encode([prefix + text])[0]) <= limit

        lines = [line.strip() for line in lines]
        return [
            []
            if not line
            else [ids]
            if len(ids) <= limit
            else encode([prefix + part for part in split_line(line, fits)])
            for line, ids in zip(lines, encode([prefix + line for line in lines]), strict=True)
        ]

    def _assemble(self, pieces: Found) -> list[Hypothesis]:
        """A line's hypotheses from its pieces' candidates. Several pieces join as one hypothesis."""
        if not pieces:
            return [Hypothesis("", 0.0, ())]
        readings = [[one] for one in pieces[0]] if len(pieces) == 1 else [[best for best, *_ in pieces]]
        hypotheses = []
        for parts in readings:
            tokens = tuple(token for part in parts for token in part.tokens)
            log_prob, length = sum(part.log_prob for part in parts), len(tokens) + len(parts)
            text = join_pieces(self._spec.tokenizers.target.decode([part.tokens for part in parts]))
            hypotheses.append(Hypothesis(text, normalise(log_prob, length, self._config.length_penalty), tokens))
        return hypotheses
