"""Time a Transformer's decoding on a GPU in nmt and CTranslate2, with the same weights.

It needs `pip install ctranslate2`, but no data and no network. It first trains the model for two minutes on a
synthetic corpus with the sentence lengths of news. Each run is then a process of its own, timed from text to text after
a warm-up. nmt keeps its defaults (bf16). CTranslate2 runs in fp16, first tries its numbers of workers and batch sizes,
and keeps the fastest. The table has both systems' BLEU, which shows that they do the same work.

To try it without a GPU: --device cpu --model transformer_tiny --vocab-size 2000 --lines 500 --batch-sizes 32 64
"""

import os
import random
from argparse import Namespace
from functools import partial
from itertools import islice
from pathlib import Path

from sacrebleu import corpus_bleu

import nmt
from nmt.io.lines import read_lines
from nmt.parallel.devices import choose_devices
from tools.bench.decode.jobs import CASES, run_jobs, tuned
from tools.bench.measure import NMT_TRAIN, flag, hardware, overrides, print_table, run_command, write_lines
from tools.bench.peers.decoding import Job
from tools.bench.synthetic import news_length_pairs, synthetic_pairs
from tools.demo_data import Pair

SINGLE_LINES, HELD_OUT_FRACTION = 100, 0.02
GOALS = {"beam": 3, "greedy": 2, "single beam": 3}  # times CTranslate2's speed
FLAGS = [
    flag("--device", "cuda:0"),
    flag("--model", "transformer_base", "a preset"),
    flag("--corpus", [], "TSV files of real pairs, instead of the synthetic ones"),
    flag("--vocab-size", 32_000),
    flag("--training-pairs", 300_000),
    flag("--minutes", 2.0, "of training"),
    flag("--lines", 32_000, "to translate"),
    flag("--batch-sizes", [1024, 512, 2048, 4096], "for CTranslate2 to try"),
    flag("--repeats", 1),
]


def make_corpus(args: Namespace) -> tuple[list[Pair], list[Pair]]:
    """The training pairs and the test pairs."""
    rng = random.Random(0)
    splits = [synthetic_pairs(rng, args.vocab_size // 2)] * 2
    if args.corpus:
        rows = (line.split("\t") for path in args.corpus for line in read_lines(path))
        rng.shuffle(pairs := list({row[0]: row[1] for row in rows if len(row) > 1}.items()))
        held_out = max(round(len(pairs) * HELD_OUT_FRACTION), 1)
        splits = [iter(partial(rng.choice, part), None) for part in (pairs[held_out:], pairs[:held_out])]
    counts = (args.training_pairs, args.lines)
    training, test = (list(islice(news_length_pairs(split, rng), n)) for split, n in zip(splits, counts, strict=True))
    return training, test


def train(args: Namespace, pairs: list[Pair], work: Path) -> Path:
    options = {
        "data.valid.path": write_lines(work / "valid", map("\t".join, pairs[:100])),
        "data.train.path": write_lines(work / "train", map("\t".join, pairs[100:])),
        "data.vocab_size": args.vocab_size,
        "model": args.model,
        "devices": args.device,
        "train.max_minutes": args.minutes,
        "out": work / "model",
    }
    print(run_command([NMT_TRAIN, *overrides(options)]).output.splitlines()[-1])
    return work / "model"


def run(args: Namespace, work: Path) -> None:
    device, (training, test) = choose_devices(args.device)[0], make_corpus(args)
    precision, peer_precision = ("auto", "float16") if device.type == "cuda" else ("fp32", "fp32")
    model, converted, rows = train(args, training, work), work / "converted", []
    nmt.export(model, converted, format="ctranslate2")
    for name, goal in GOALS.items():
        case = CASES[name]
        lines, references = map(list, zip(*test[: SINGLE_LINES if case.callers else None], strict=True))
        warm_up = [source for source, _ in training[: len(lines) // 2]]
        job = Job("nmt", str(model), precision, case.beam, lines, case.callers, os.cpu_count() or 1)
        job = job._replace(device=str(device), prefix="", warm_up=warm_up, batch_size=args.batch_sizes[0])
        peer = job._replace(system="CTranslate2", model=str(converted), precision=peer_precision)
        peer = tuned(peer, args.batch_sizes)
        rates, runs = run_jobs({"nmt": job, "CTranslate2": peer}, args.repeats)
        ours, theirs = rates.values()
        bleu = (f"{corpus_bleu(own[-1].texts, [references], force=True).score:.2f}" for own in runs.values())
        speeds = f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"
        rows.append([case.title, *speeds, goal, *bleu, f"{peer.workers}, {peer.batch_size}"])
    print(f"\n{hardware(device)}; {args.model}; target tokens/s")
    print_table(["search", "nmt", "CTranslate2", "ratio", "goal", "nmt's BLEU", "its BLEU", "its workers, batch"], rows)
