"""Training nmt and a peer on the same SentencePiece pieces, and reading their speeds in target tokens/s.

nmt, eole and OpenNMT-py all count a target's pieces and its EOS, but no padding.
"""

import re
import statistics
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor

from nmt.data.tokenizers.training import train_tokenizers
from tools.bench.measure import NMT_TRAIN, events, overrides, read_aligned, read_stripped, run_command, write_lines

REPORTS = 3  # speed reports in a run; each system's first one is dropped as warm-up


class Speed(NamedTuple):
    tokens_per_second: float
    peak_megabytes: float


def write_encoded(tokenizer: SentencePieceProcessor, text: Path, encoded: Path) -> None:
    write_lines(encoded, map(" ".join, tokenizer.encode(read_stripped(text), out_type=str)))


def write_peer_corpus(tokenizer: SentencePieceProcessor, source: Path, target: Path, work: Path) -> None:
    """What a peer trains on: text that is already split into pieces, and their vocabulary."""
    write_encoded(tokenizer, source, work / "pieces.src")
    write_encoded(tokenizer, target, work / "pieces.tgt")
    ordinary = (i for i in range(len(tokenizer)) if not (tokenizer.is_control(i) or tokenizer.is_unknown(i)))
    write_lines(work / "vocab.txt", (f"{tokenizer.id_to_piece(i)}\t1" for i in ordinary))


def prepare_corpus(source: Path, target: Path, vocab_size: int, work: Path) -> None:
    """Trains one tokenizer for both systems, and writes the peer's corpus."""
    pairs = [(one.strip(), other.strip()) for one, other in read_aligned([str(source), str(target)])]
    train_tokenizers(pairs, vocab_size, joint=True).save(work)
    tokenizer = SentencePieceProcessor(model_file=str(work / "tokenizer.model"))
    if len(tokenizer) < vocab_size:
        sys.exit(f"the corpus fills only {len(tokenizer)} of {vocab_size} pieces; lower --vocab-size")
    write_peer_corpus(tokenizer, source, target, work)


def nmt_speed(args: Namespace, work: Path, seed: int, options: dict[str, Any]) -> Speed:
    """Trains with Adam on the corpus and tokenizer of `prepare_corpus`."""
    with TemporaryDirectory() as scratch:
        # The peers do not validate, so validation must cost neither time nor memory.
        valid, out = write_lines(Path(scratch, "valid.txt"), ["A"]), Path(scratch, "run")
        shared = {
            "data.train.src": args.source,
            "data.train.tgt": args.target,
            "data.valid.src": valid,
            "data.valid.tgt": valid,
            "data.tokenizer": work / "tokenizer.model",
            "data.copy_augmentation": 0,  # so that both systems have the same data
            "train.max_steps": args.steps,
            "train.log_every": args.steps // REPORTS,
            "optim": "adam",
            "devices": args.device,
            "precision": args.precision,
            "seed": seed,
            "out": out,
        }
        result = run_command([NMT_TRAIN, *overrides(shared | options)])
        rates = [event["target_tokens_per_second"] for event in events(out, "log")]
    return Speed(statistics.mean(rates[1:]), result.peak_megabytes)


def peer_speed(command: Sequence[str | Path], work: Path, vocab_size: int) -> Speed:
    """eole and OpenNMT-py have the same log format."""
    result = run_command(command, cwd=work)
    rates = [float(rate) for rate in re.findall(r"/\s*(\d+) tok/s", result.output)]
    if len(rates) < 2:
        sys.exit(f"{command[0]} reported no speed:\n{result.output}")
    if f"tgt vocab size = {vocab_size}\n" not in result.output:
        sys.exit(f"{command[0]} did not use all {vocab_size} pieces:\n{result.output}")
    return Speed(statistics.mean(rates[1:]), result.peak_megabytes)
