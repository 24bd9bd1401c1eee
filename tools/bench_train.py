"""Time training beside eole: the same model, dropout, pieces and token budget, taking turns in one run.

eole needs an environment of its own; docs/performance.md says how to make it.
"""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from measure import MULTI30K, processor, take_turns
from peers import nmt_speed, peer_speed, write_pieces

from nmt.models.config import load_preset
from nmt.parallel.devices import choose_dtype

REPORT_EVERY = 10  # steps; each system's first report is left out as warm-up
DROPOUT = 0.1  # everywhere, since eole has one rate for a block's output and for its activations


def time_nmt(arguments: argparse.Namespace, work: Path, turn: int) -> float:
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
    }
    return nmt_speed(keys)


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
    return peer_speed([arguments.eole.absolute(), "train", "-config", "eole.yaml"], work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eole", type=Path, required=True, help="the eole command, in its own environment")
    parser.add_argument("--source", type=Path, default=MULTI30K / "train.en")
    parser.add_argument("--target", type=Path, default=MULTI30K / "train.de")
    parser.add_argument("--model", default="transformer_small")
    parser.add_argument("--vocab-size", type=int, default=8000)
    parser.add_argument("--batch-tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=3 * REPORT_EVERY)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    # eole is tried in every precision that the processor really has, and its best counts.
    has_bf16 = choose_dtype("auto", [torch.device("cpu")]) == torch.bfloat16
    precisions = ["bf16", "fp32"] if has_bf16 else ["fp32"]
    print(f"{processor()}; {arguments.model}, {arguments.batch_tokens} tokens a batch; target tokens/s", flush=True)
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_pieces(arguments.source, arguments.target, arguments.vocab_size, work)
        peers = {f"eole {precision}": partial(time_eole, arguments, work, precision) for precision in precisions}
        medians = take_turns({"nmt": partial(time_nmt, arguments, work), **peers}, arguments.turns)
    ours = medians.pop("nmt")
    print(f"ratio: {ours / max(medians.values()):.2f}")


if __name__ == "__main__":
    main()
