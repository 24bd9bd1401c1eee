"""Text in, text out."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nmt.data.buckets import cut_batches
from nmt.data.lines import check_line_size
from nmt.data.store import Sentences
from nmt.decode.config import SearchConfig
from nmt.decode.hooks import BanTokens, LimitLength
from nmt.decode.search import Candidate, Search, normalise
from nmt.decode.segments import join_pieces, split_line
from nmt.decode.windows import full_windows
from nmt.errors import UserError, unknown
from nmt.models.contract import Model
from nmt.models.folder import ModelSpec, load_spec, read_weights
from nmt.parallel.devices import Devices, choose_device, choose_dtype, is_out_of_memory

_HYPOTHESES_IN_A_BATCH = 1024  # each has a score for every token of the vocabulary


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # the summed log-probability over length ** length_penalty, with EOS counted in both
    tokens: tuple[int, ...]  # target ids, without EOS


class Translator:
    """A model that is ready to translate. Make one with `Translator.load`."""

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        self._spec, self._model = spec, model.eval()
        self._source, self._target = spec.tokenizers.source, spec.tokenizers.target
        self._device = next(model.parameters()).device

    @classmethod
    def load(
        cls, model: str | Path, *, devices: Devices = "auto", precision: str = "auto", allow_code: bool = False
    ) -> "Translator":
        """`allow_code` lets the folder of a custom model name a class to import."""
        device = choose_device(devices)
        dtype = choose_dtype(precision, device)
        spec = load_spec(Path(model), allow_code)
        network = spec.build_blank()
        read_weights(Path(model), network)
        return cls(spec, network.to(device, dtype))

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each line. The options are the search keys of `nmt-translate`, such as `beam`."""
        return [hypotheses[0].text for hypotheses in self.search(lines, **options)]

    def search(self, lines: Iterable[str], **options: Any) -> Iterator[list[Hypothesis]]:
        """Each line's `nbest` hypotheses, best first. Lines are read as results are taken, so any number may pass."""
        if isinstance(lines, str):
            raise UserError("give a list of lines, not one string: translate([text])")
        known = [spec.name for spec in fields(SearchConfig)]
        if strange := options.keys() - known:
            raise unknown("option", min(strange), known)
        config = SearchConfig(**options)
        return (result for window in full_windows(_checked(lines)) for result in self._search_window(window, config))

    def _search_window(self, lines: list[str], config: SearchConfig) -> list[list[Hypothesis]]:
        pieces = self._encode(lines, config)
        found = iter(self._search_pieces([ids for line in pieces for ids in line], config))
        return [self._assemble(list(islice(found, len(line))), config) for line in pieces]

    def _encode(self, lines: list[str], config: SearchConfig) -> list[list[list[int]]]:
        """The token ids of each line's pieces: none for a blank line, several for a long one."""
        prefix, encode = config.source_prefix, self._source.encode
        limit = (config.max_input_length or self._spec.max_input_length) + len(encode([prefix.rstrip()])[0])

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

    def _search_pieces(self, pieces: list[list[int]], config: SearchConfig) -> list[list[Candidate]]:
        sources = Sentences.from_ids(pieces, self._source.vocabulary)
        lengths = np.diff(sources.offsets)
        order = np.argsort(lengths, kind="stable")
        found: dict[int, list[Candidate]] = {}
        most_rows = config.batch_size or max(_HYPOTHESES_IN_A_BATCH // config.beam, 1)
        for rows in cut_batches(order, lengths[order], config.batch_tokens, most_rows):
            try:
                found.update(zip(rows.tolist(), self._search_batch(sources, rows, config), strict=True))
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise UserError("out of memory while translating; lower batch_tokens or beam") from error
                raise
        if not all(found.values()):
            raise UserError("the model gives scores that are not finite; try precision=fp32, or an earlier model")
        return [found[row] for row in range(len(pieces))]

    @torch.inference_mode()
    def _search_batch(self, sources: Sentences, rows: np.ndarray, config: SearchConfig) -> list[list[Candidate]]:
        vocabulary, device = self._target.vocabulary, self._device
        limits = [config.max_output_length or 3 * (length - 1) + 10 for length in sources.lengths(rows).tolist()]
        hooks = (BanTokens(vocabulary.banned, device), LimitLength(limits, vocabulary.eos, device))
        memory = self._model.encode(*(torch.from_numpy(array).to(device) for array in sources.padded(rows)))
        return Search(self._model, vocabulary, config.beam, config.length_penalty)(memory, hooks)

    def _assemble(self, pieces: list[list[Candidate]], config: SearchConfig) -> list[Hypothesis]:
        """A line's hypotheses from its pieces' candidates. Several pieces join as one hypothesis."""
        if not pieces:
            return [Hypothesis("", 0.0, ())]
        readings = [[one] for one in pieces[0][: config.nbest]] if len(pieces) == 1 else [[best for best, *_ in pieces]]
        hypotheses = []
        for parts in readings:
            tokens = tuple(token for part in parts for token in part.tokens)
            score = normalise(sum(part.log_prob for part in parts), len(tokens) + len(parts), config.length_penalty)
            text = join_pieces(self._target.decode([part.tokens for part in parts]))
            hypotheses.append(Hypothesis(text, score, tokens))
        return hypotheses


def _checked(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise UserError(f"line {number} of the input is {type(line).__name__}, not a string")
        check_line_size(line, "the input", number)
        if re.search("[\ud800-\udfff]", line):
            raise UserError(f"line {number} of the input is not valid text: it holds half a surrogate pair")
        yield line
