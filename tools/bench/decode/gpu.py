"""Train a Transformer for two minutes, and time it from text to text in nmt and in CTranslate2, on the same weights.

It needs no data and no network, but CTranslate2 is no dependency of nmt: `pip install ctranslate2`.
CTranslate2 first tries its numbers of workers and batch sizes, and keeps the fastest. nmt keeps its defaults.
To try it without a GPU: --device cpu --model transformer_tiny --vocab-size 2000 --lines 500 --batch-sizes 32 64
"""

import argparse
import os
import random
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import sacrebleu

from nmt.io.lines import read_lines
from nmt.parallel.devices import choose_devices
from tools.bench.decode.cpu import CASES, Run, at_its_best, run_job
from tools.bench.measure import NMT_TRAIN, hardware, overrides, print_table, run, take_turns
from tools.bench.peers.ctranslate2_model import write_ctranslate2_model
from tools.bench.peers.decoding import Job
from tools.bench.synthetic import as_long_as_news, invented_pairs
from tools.demo_data import Pair

TRAINING_PAIRS, LINES_ONE_BY_ONE, HELD_OUT_SHARE = 300_000, 100, 0.02
TARGETS = {"beam": 3.0, "greedy": 2.0, "single beam": 3.0}  # times CTranslate2's speed


def make_corpus(arguments: argparse.Namespace) -> tuple[list[Pair], list[Pair]]:
    """To train on, and to translate."""
    draw = random.Random(0)
    sides = [invented_pairs(draw, arguments.vocab_size // 2)] * 2
    if arguments.corpus:
        rows = (line.split("\t") for path in arguments.corpus for line in read_lines(path))
        draw.shuffle(pairs := list({row[0]: row[1] for row in rows if len(row) > 1}.items()))
        cut = max(round(len(pairs) * HELD_OUT_SHARE), 1)
        sides = [iter(partial(draw.choice, part), None) for part in (pairs[cut:], pairs[:cut])]
    counts = (arguments.training_pairs, arguments.lines)
    training, test = (list(islice(as_long_as_news(side, draw), n)) for side, n in zip(sides, counts, strict=True))
    return training, test


def train(arguments: argparse.Namespace, pairs: list[Pair], folder: Path) -> Path:
    for name, part in (("valid", pairs[:100]), ("train", pairs[100:])):
        (folder / name).write_text("".join(f"{source}\t{target}\n" for source, target in part), encoding="utf-8")
    keys = {"data.train.path": folder / "train", "data.valid.path": folder / "valid", "out": folder / "model"}
    keys |= {"model": arguments.model, "data.vocab_size": arguments.vocab_size, "devices": arguments.device}
    print(run([NMT_TRAIN, *overrides(keys), f"train.max_minutes={arguments.minutes}"]).output.splitlines()[-1])
    return folder / "model"


def compare(name: str, jobs: list[Job], references: list[str], turns: int) -> list[str]:
    runs: dict[str, Run] = {}

    def measure(job: Job, turn: int) -> float:
        runs[job.system] = run_job(job)
        return runs[job.system].rate

    ours, theirs = take_turns({job.system: partial(measure, job) for job in jobs}, turns).values()
    bleu = (f"{sacrebleu.corpus_bleu(one.texts, [references], force=True).score:.2f}" for one in runs.values())
    ratios = f"{ours / theirs:.2f}", f"{TARGETS[name]:.0f}"
    return [
        CASES[name].title,
        f"{ours:,.0f}",
        f"{theirs:,.0f}",
        *ratios,
        *bleu,
        f"{jobs[1].workers}, {jobs[1].batch_size}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--model", default="transformer_base", help="a preset")
    parser.add_argument("--corpus", nargs="+", help="TSV files of real pairs, in place of the invented languages")
    parser.add_argument("--vocab-size", type=int, default=32_000)
    parser.add_argument("--training-pairs", type=int, default=TRAINING_PAIRS)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--lines", type=int, default=32_000, help="to translate")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1024, 512, 2048, 4096], help="CTranslate2's")
    parser.add_argument("--turns", type=int, default=1)
    arguments = parser.parse_args()

    device, (training, test) = choose_devices(arguments.device)[0], make_corpus(arguments)
    is_gpu, rows = device.type == "cuda", []
    with TemporaryDirectory() as scratch:
        model, converted = train(arguments, training, Path(scratch)), Path(scratch, "converted")
        write_ctranslate2_model(model, converted)
        for name in TARGETS:
            case = CASES[name]
            lines, references = map(list, zip(*test[: LINES_ONE_BY_ONE if case.callers else None], strict=True))
            warm_up = [source for source, _ in training[: len(lines) // 2]]
            job = Job(
                "nmt", str(model), "auto" if is_gpu else "fp32", case.beam, lines, case.callers, os.cpu_count() or 1
            )
            job = job._replace(device=str(device), prefix="", warm_up=warm_up, batch_size=arguments.batch_sizes[0])
            peer = job._replace(system="CTranslate2", model=str(converted), precision="float16" if is_gpu else "fp32")
            rows.append(compare(name, [job, at_its_best(peer, arguments.batch_sizes)], references, arguments.turns))
    print(f"\n{hardware(device)}; {arguments.model}; target tokens/s")
    print_table(["search", "nmt", "CTranslate2", "ratio", "goal", "nmt's BLEU", "its BLEU", "its workers, batch"], rows)


if __name__ == "__main__":
    main()
