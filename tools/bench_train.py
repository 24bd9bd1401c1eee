"""Time training beside eole: the same model, dropout, pieces and token budget, taking turns in one run.

eole needs an environment of its own; docs/performance.md says how to make it.
"""

import argparse
import json
import os
import re
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from measure import NMT_TRAIN, processor, run
from sentencepiece import SentencePieceProcessor

from nmt.data.lines import read_aligned
from nmt.data.subwords import train_tokenizers
from nmt.models.config import load_preset
from nmt.parallel.devices import choose_dtype

REPORT_EVERY = 10  # steps; each system's first report is left out as warm-up
DROPOUT = 0.1  # everywhere, since eole has one rate for a block's output and for its activations


def write_pieces(source: Path, target: Path, vocab_size: int, work: Path) -> None:
    """One tokenizer for both systems. eole reads the text already cut into its pieces."""
    pairs = [(one.strip(), other.strip()) for one, other in read_aligned([str(source), str(target)])]
    train_tokenizers(pairs, vocab_size, joint=True).save(work)
    pieces = SentencePieceProcessor(model_file=str(work / "tokenizer.model"))
    for name, side in zip(("pieces.src", "pieces.tgt"), zip(*pairs, strict=True), strict=True):
        lines = (" ".join(line) + "\n" for line in pieces.encode(list(side), out_type=str))
        (work / name).write_text("".join(lines), encoding="utf-8")
    ordinary = (index for index in range(vocab_size) if not (pieces.is_control(index) or pieces.is_unknown(index)))
    (work / "vocab.txt").write_text("".join(f"{pieces.id_to_piece(i)}\t1\n" for i in ordinary), encoding="utf-8")


def time_nmt(arguments: argparse.Namespace, work: Path, turn: int) -> float:
    out = work / f"nmt-{turn}"
    keys = {
        "data.train.src": arguments.source,
        "data.train.tgt": arguments.target,
        "data.tokenizer": work / "tokenizer.model",
        "data.batch_tokens": arguments.batch_tokens,
        "model": arguments.model,
        **{f"model.{name}dropout": DROPOUT for name in ("", "attention_", "activation_")},
        "train.max_steps": arguments.steps,
        "train.log_every": REPORT_EVERY,
        "devices": "cpu",
        "seed": turn,
        "out": out,
    }
    run([NMT_TRAIN, *(f"{key}={value}" for key, value in keys.items())])
    events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return statistics.mean([event["target_tokens_per_second"] for event in events if event["event"] == "log"][1:])


def eole_config(arguments: argparse.Namespace, precision: str, turn: int) -> dict[str, Any]:
    model = asdict(load_preset(arguments.model))
    return {
        "data": {"corpus": {"path_src": "pieces.src", "path_tgt": "pieces.tgt"}},
        "src_vocab": "vocab.txt",
        "share_vocab": True,
        "report_every": REPORT_EVERY,
        "seed": turn,
        "training": {
            "model_path": f"eole-{precision}-{turn}",
            "train_steps": arguments.steps,
            "save_checkpoint_steps": 10 * arguments.steps,
            "batch_type": "tokens",
            "batch_size": arguments.batch_tokens,
            "bucket_size": 32_768,
            "num_workers": 0,
            "optim": "adam",
            "decay_method": "noam",
            "learning_rate": 2,
            "warmup_steps": 1000,
            "max_grad_norm": 1,
            "normalization": "tokens",
            "label_smoothing": 0.1,
            "param_init_method": "xavier_uniform",
            "dropout": [DROPOUT],
            "attention_dropout": [DROPOUT],
            "compute_dtype": precision,
            "self_attn_backend": "pytorch",
        },
        "model": {
            "architecture": "transformer",
            "layers": model["encoder_layers"],
            "hidden_size": model["width"],
            "transformer_ff": model["feed_forward"],
            "heads": model["heads"],
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "generator_bias": False,
            "embeddings": {"word_vec_size": model["width"], "position_encoding_type": "SinusoidalInterleaved"},
        },
    }


def time_eole(arguments: argparse.Namespace, work: Path, precision: str, turn: int) -> float:
    (work / "eole.yaml").write_text(yaml.safe_dump(eole_config(arguments, precision, turn)))
    log = run([arguments.eole.absolute(), "train", "-config", "eole.yaml"], cwd=work).output
    rates = [float(rate) for rate in re.findall(r"/\s*(\d+) tok/s", log)]
    if len(rates) < 2:
        sys.exit(f"eole reported no speed:\n{log}")
    return statistics.mean(rates[1:])


def main() -> None:
    data = Path(os.environ.get("NMT_DATA", "data")).absolute() / "multi30k"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eole", type=Path, required=True, help="the eole command, in its own environment")
    parser.add_argument("--source", type=Path, default=data / "train.en")
    parser.add_argument("--target", type=Path, default=data / "train.de")
    parser.add_argument("--model", default="transformer_small")
    parser.add_argument("--vocab-size", type=int, default=8000)
    parser.add_argument("--batch-tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=3 * REPORT_EVERY)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    # eole is tried in every precision that the processor really has, and its best counts.
    has_bf16 = choose_dtype("auto", torch.device("cpu")) == torch.bfloat16
    precisions = ["bf16", "fp32"] if has_bf16 else ["fp32"]
    print(f"{processor()}; {arguments.model}, {arguments.batch_tokens} tokens a batch; target tokens/s", flush=True)
    rates: dict[str, list[float]] = {}
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_pieces(arguments.source, arguments.target, arguments.vocab_size, work)
        for turn in range(1, arguments.turns + 1):
            rates.setdefault("nmt", []).append(time_nmt(arguments, work, turn))
            for precision in precisions:
                rates.setdefault(f"eole {precision}", []).append(time_eole(arguments, work, precision, turn))
            print(f"turn {turn}: " + ", ".join(f"{name} {rate[-1]:.0f}" for name, rate in rates.items()), flush=True)
    medians = {name: statistics.median(rate) for name, rate in rates.items()}
    print("median: " + ", ".join(f"{name} {rate:.0f}" for name, rate in medians.items()))
    ours = medians.pop("nmt")
    print(f"ratio: {ours / max(medians.values()):.2f}")


if __name__ == "__main__":
    main()
