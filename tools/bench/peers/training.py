"""Running nmt and a peer on the same pieces, and reading their training speeds in target tokens/s.

All three systems count a target's pieces and its EOS, and no padding.
"""

import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor

from nmt.data.tokenizers.training import train_tokenizers
from nmt.io.lines import read_aligned
from tools.bench.measure import NMT_TRAIN, events, overrides, run


class Speed(NamedTuple):
    tokens_per_second: float
    peak_megabytes: float


def read_lines(path: Path) -> list[str]:
    return [line.strip() for (line,) in read_aligned([str(path)])]


def write_cut(pieces: SentencePieceProcessor, text: Path, cut: Path) -> None:
    lines = (" ".join(line) + "\n" for line in pieces.encode(read_lines(text), out_type=str))
    cut.write_text("".join(lines), encoding="utf-8")


def write_corpus(pieces: SentencePieceProcessor, source: Path, target: Path, work: Path) -> None:
    """What a peer trains on: the text already cut into pieces, and a list of them."""
    write_cut(pieces, source, work / "pieces.src")
    write_cut(pieces, target, work / "pieces.tgt")
    ordinary = (index for index in range(len(pieces)) if not (pieces.is_control(index) or pieces.is_unknown(index)))
    (work / "vocab.txt").write_text("".join(f"{pieces.id_to_piece(i)}\t1\n" for i in ordinary), encoding="utf-8")


def write_pieces(source: Path, target: Path, vocab_size: int, work: Path) -> None:
    """One tokenizer for both systems."""
    pairs = [(one.strip(), other.strip()) for one, other in read_aligned([str(source), str(target)])]
    train_tokenizers(pairs, vocab_size, joint=True).save(work)
    pieces = SentencePieceProcessor(model_file=str(work / "tokenizer.model"))
    if len(pieces) < vocab_size:
        sys.exit(f"the corpus fills only {len(pieces)} of {vocab_size} pieces; lower --vocab-size")
    write_corpus(pieces, source, target, work)


def nmt_speed(keys: dict[str, Any]) -> Speed:
    """The first report is left out as warm-up, here and for the peer."""
    with TemporaryDirectory() as scratch:
        valid, out = Path(scratch, "valid.txt"), Path(scratch, "run")
        valid.write_text("A\n")  # the peers do not validate, so it must cost neither time nor memory
        finished = run([NMT_TRAIN, *overrides(keys | {"data.valid.src": valid, "data.valid.tgt": valid, "out": out})])
        rates = [event["target_tokens_per_second"] for event in events(out, "log")]
    return Speed(statistics.mean(rates[1:]), finished.peak_megabytes)


def peer_speed(command: Sequence[str | Path], work: Path, vocab_size: int) -> Speed:
    """eole and OpenNMT-py log alike."""
    finished = run(command, cwd=work)
    rates = [float(rate) for rate in re.findall(r"/\s*(\d+) tok/s", finished.output)]
    if len(rates) < 2:
        sys.exit(f"{command[0]} reported no speed:\n{finished.output}")
    if f"tgt vocab size = {vocab_size}\n" not in finished.output:
        sys.exit(f"{command[0]} did not use all {vocab_size} pieces:\n{finished.output}")
    return Speed(statistics.mean(rates[1:]), finished.peak_megabytes)
