"""Time the LSTM's training beside OpenNMT-py: the same sizes, dropout, pieces and sentences a batch, in one run.

OpenNMT-py cannot tie its output layer to narrower embeddings, so nmt runs both ways, and "untied" is like for like.
OpenNMT-py needs an environment of its own; docs/performance.md says how to make it.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from nmt import LSTMConfig
from nmt.parallel.devices import choose_devices
from tools.bench.measure import MULTI30K, hardware, take_turns
from tools.bench.peers.training import nmt_speed, peer_speed, write_pieces

REPORTS = 3


def time_nmt(arguments: argparse.Namespace, work: Path, feeds: bool, tied: bool, turn: int) -> float:
    return nmt_speed(
        {
            "data.train.src": arguments.source,
            "data.train.tgt": arguments.target,
            "data.tokenizer": work / "tokenizer.model",
            "data.copy_augmentation": 0,  # so that both systems have the same data
            "data.batch_size": arguments.batch_size,
            "model": "lstm",
            "model.input_feeding": feeds,
            "model.tied_output": tied,
            "train.max_steps": arguments.steps,
            "train.log_every": arguments.steps // REPORTS,
            "optim": "adam",
            "devices": arguments.device,
            "precision": arguments.precision,
            "seed": turn,
        }
    ).tokens_per_second


def time_opennmt(arguments: argparse.Namespace, work: Path, feeds: bool, precision: str, turn: int) -> float:
    """It is spared the bridge and label smoothing, which nmt pays for."""
    model = LSTMConfig()
    config = {
        "data": {"corpus": {"path_src": "pieces.src", "path_tgt": "pieces.tgt"}},
        "src_vocab": "vocab.txt",
        "share_vocab": True,
        "src_vocab_size": arguments.vocab_size,
        "vocab_size_multiple": 1,
        "share_embeddings": True,
        "save_model": "opennmt",
        "save_checkpoint_steps": 10 * arguments.steps,
        "train_steps": arguments.steps,
        "report_every": arguments.steps // REPORTS,
        "seed": turn,
        "batch_type": "sents",
        "batch_size": arguments.batch_size,
        "bucket_size": 32_768,
        "num_workers": 2 if arguments.device.type == "cuda" else 0,
        "optim": "adam",
        "learning_rate": 0.001,
        "encoder_type": "brnn",
        "rnn_type": "LSTM",
        "enc_layers": model.encoder_layers,
        "dec_layers": model.decoder_layers,
        "hidden_size": model.width,
        "word_vec_size": model.embedding_width,
        "dropout": [model.dropout],
        "input_feed": int(feeds),
        "model_dtype": precision,
        "gpu_ranks": [0] if arguments.device.type == "cuda" else [],
    }
    (work / "opennmt.yaml").write_text(yaml.safe_dump(config))
    command = [arguments.opennmt.absolute(), "-config", "opennmt.yaml"]
    return peer_speed(command, work, arguments.vocab_size).tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opennmt", type=Path, required=True, help="the onmt_train command, in its own environment")
    parser.add_argument("--source", type=Path, default=MULTI30K / "train.en")
    parser.add_argument("--target", type=Path, default=MULTI30K / "train.de")
    parser.add_argument("--vocab-size", type=int, default=8000)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=75)
    parser.add_argument("--device", type=lambda name: choose_devices(name)[0], default="cpu", help="cpu or cuda")
    parser.add_argument("--precision", choices=("auto", "fp32"), default="auto", help="fp32 holds both systems to it")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    # The peer's best counts. It has no bf16, and its fp16 is for GPUs only.
    precisions = ["fp32", "fp16"] if arguments.device.type == "cuda" and arguments.precision == "auto" else ["fp32"]
    setting = f"{arguments.batch_size} sentences a batch, precision {arguments.precision}"
    print(f"{hardware(arguments.device)}; {setting}; target tokens/s", flush=True)
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_pieces(arguments.source, arguments.target, arguments.vocab_size, work)
        for feeds in (True, False):
            print("with input feeding" if feeds else "without input feeding")
            ours = {name: partial(time_nmt, arguments, work, feeds, name == "tied") for name in ("untied", "tied")}
            peers = {f"OpenNMT-py {one}": partial(time_opennmt, arguments, work, feeds, one) for one in precisions}
            medians = take_turns({**ours, **peers}, arguments.turns)
            peer = max(medians[name] for name in peers)
            print("ratio: " + "; ".join(f"{name} {medians[name] / peer:.2f}" for name in ours))


if __name__ == "__main__":
    main()
