"""Time an LSTM's training in nmt and OpenNMT-py, with and without input feeding.

Both get the same depth, widths, dropout, SentencePiece pieces and sentences per batch. OpenNMT-py is spared the bridge
and label smoothing, which nmt pays for. The first third of each run is dropped as warm-up.

For a like-for-like ratio, pass `--precision fp32` and read the "untied" row. OpenNMT-py has no bf16, and cannot tie its
output layer to narrower embeddings, as the `lstm` preset does to save about a sixth of the arithmetic.

The `train` subcommand installs OpenNMT-py as runs/peers/bin/onmt_train. The manual's figures are from `--steps 45`,
and in fp32 from `--repeats 5`.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

import yaml

from nmt import LSTMConfig
from nmt.parallel.devices import choose_devices
from tools.bench.measure import CORPUS, REPEATS, flag, hardware, median_rates, print_rates
from tools.bench.peers.training import REPORTS, nmt_speed, peer_speed, prepare_corpus

FLAGS = [
    flag("--opennmt", help="the onmt_train command, in its own environment", type=Path, required=True),
    *CORPUS,
    flag("--vocab-size", 8000),
    flag("--batch-size", 32, "in sentences"),
    flag("--steps", 75),
    flag("--device", "cpu", "cpu or cuda"),
    flag("--precision", "auto", "fp32 applies to both systems", choices=("auto", "fp32")),
    REPEATS,
]


def time_nmt(args: Namespace, work: Path, input_feeding: bool, tied: bool, seed: int) -> float:
    options = {"model": "lstm", "model.input_feeding": input_feeding, "model.tied_output": tied}
    return nmt_speed(args, work, seed, options | {"data.batch_size": args.batch_size}).tokens_per_second


def time_opennmt(args: Namespace, work: Path, input_feeding: bool, precision: str, seed: int) -> float:
    model = LSTMConfig()
    config = {
        "data": {"corpus": {"path_src": "pieces.src", "path_tgt": "pieces.tgt"}},
        "src_vocab": "vocab.txt",
        "share_vocab": True,
        "src_vocab_size": args.vocab_size,
        "vocab_size_multiple": 1,
        "share_embeddings": True,
        "save_model": "opennmt",
        "save_checkpoint_steps": 10 * args.steps,
        "train_steps": args.steps,
        "report_every": args.steps // REPORTS,
        "seed": seed,
        "batch_type": "sents",
        "batch_size": args.batch_size,
        "bucket_size": 32_768,
        "num_workers": 2 if args.device.type == "cuda" else 0,
        "optim": "adam",
        "learning_rate": 0.001,
        "encoder_type": "brnn",
        "rnn_type": "LSTM",
        "enc_layers": model.encoder_layers,
        "dec_layers": model.decoder_layers,
        "hidden_size": model.width,
        "word_vec_size": model.embedding_width,
        "dropout": [model.dropout],
        "input_feed": int(input_feeding),
        "model_dtype": precision,
        "gpu_ranks": [0] if args.device.type == "cuda" else [],
    }
    (work / "opennmt.yaml").write_text(yaml.safe_dump(config))
    command = [args.opennmt.absolute(), "-config", "opennmt.yaml"]
    return peer_speed(command, work, args.vocab_size).tokens_per_second


def run(args: Namespace, work: Path) -> None:
    args.device = choose_devices(args.device)[0]
    # The peer's fastest precision counts. Its fp16 is for GPUs only.
    precisions = ["fp32", "fp16"] if args.device.type == "cuda" and args.precision == "auto" else ["fp32"]
    print(f"{hardware(args.device)}; {args.batch_size} sentences per batch, precision {args.precision}", flush=True)
    prepare_corpus(args.source, args.target, args.vocab_size, work)
    for input_feeding in (True, False):
        print("\nwith input feeding" if input_feeding else "\nwithout input feeding")
        ours = {
            f"nmt, {name}": partial(time_nmt, args, work, input_feeding, name == "tied") for name in ("untied", "tied")
        }
        peers = {f"OpenNMT-py {one}": partial(time_opennmt, args, work, input_feeding, one) for one in precisions}
        rates = median_rates({**ours, **peers}, args.repeats)
        print_rates(rates, max(rates[name] for name in peers))
