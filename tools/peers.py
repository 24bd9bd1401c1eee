"""Running nmt and a peer on the same pieces, and reading their training speeds in target tokens/s."""

import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measure import NMT_TRAIN, run
from sentencepiece import SentencePieceProcessor

from nmt.data.lines import read_aligned
from nmt.data.subwords import train_tokenizers


def write_pieces(source: Path, target: Path, vocab_size: int, work: Path) -> None:
    """One tokenizer for both systems. The peer reads the text already cut into its pieces."""
    pairs = [(one.strip(), other.strip()) for one, other in read_aligned([str(source), str(target)])]
    train_tokenizers(pairs, vocab_size, joint=True).save(work)
    pieces = SentencePieceProcessor(model_file=str(work / "tokenizer.model"))
    for name, side in zip(("pieces.src", "pieces.tgt"), zip(*pairs, strict=True), strict=True):
        lines = (" ".join(line) + "\n" for line in pieces.encode(list(side), out_type=str))
        (work / name).write_text("".join(lines), encoding="utf-8")
    ordinary = (index for index in range(vocab_size) if not (pieces.is_control(index) or pieces.is_unknown(index)))
    (work / "vocab.txt").write_text("".join(f"{pieces.id_to_piece(i)}\t1\n" for i in ordinary), encoding="utf-8")


def nmt_speed(keys: dict[str, Any]) -> float:
    """The first report is left out as warm-up, here and for the peer."""
    with TemporaryDirectory() as out:
        run([NMT_TRAIN, f"out={out}", *(f"{key}={value}" for key, value in keys.items())])
        events = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return statistics.mean([event["target_tokens_per_second"] for event in events if event["event"] == "log"][1:])


def peer_speed(command: Sequence[str | Path], work: Path) -> float:
    """eole and OpenNMT-py log alike."""
    log = run(command, cwd=work).output
    rates = [float(rate) for rate in re.findall(r"/\s*(\d+) tok/s", log)]
    if len(rates) < 2:
        sys.exit(f"{command[0]} reported no speed:\n{log}")
    return statistics.mean(rates[1:])
