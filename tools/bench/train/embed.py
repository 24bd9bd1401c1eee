"""Measure nmt-embed's speed and quality.

  gensim  skip-gram and Swivel, against gensim's skip-gram with the same settings and threads
  ranks   two single-threaded ranks against one, and against two independent runs at once
  count   Swivel's co-occurrence counting for 3 million words of a generated text, with at most 64 open files

The corpus is english/*.gz in the data folder, as lower-cased runs of a to z. The manual's has MASC, WikiText-2, Pang
and Lee's film reviews, and State of the Union addresses. Vectors have 100 dimensions. gensim scores all of them, on
WordSim-353 (Finkelstein et al., 2002) and word2vec's analogies, from word-eval/. The systems alternate, once for each
seed. Times are medians, and scores are means. Both systems' whole commands include importing torch.

Threads and ranks scale worse where they contend: all of skip-gram's threads write the same frequent rows, and its
ranks spend about a tenth of their time merging.
"""

import re
import resource
import statistics
import sys
import time
from argparse import SUPPRESS, Namespace
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gensim.models import KeyedVectors, Word2Vec

from nmt.io.lines import read_lines
from tools.bench.measure import DATA, NMT_EMBED, flag, print_table, processor, run_command, write_lines

DIM, EPOCHS = 100, 5  # skip-gram's other defaults are gensim's too
ENGLISH, QUESTIONS = DATA / "english", DATA / "word-eval"
FLAGS = [
    flag("part", choices=["gensim", "ranks", "count"]),
    flag("options", [], "more options for nmt-embed, such as method=swivel"),
    flag("--seeds", [1, 2, 3]),
    flag("--words", 3_000_000, "the vocabulary of the generated text"),
    flag("--run-gensim", help=SUPPRESS, nargs=3),
]


class Result(NamedTuple):
    training: float  # seconds
    whole: float  # including start-up, counting and writing
    similarity: float
    analogies: float


def scored(path: Path, training: float, whole: float) -> Result:
    vectors = KeyedVectors.load_word2vec_format(path, binary=True)
    similarity = vectors.evaluate_word_pairs(QUESTIONS / "wordsim353.tsv")[1].statistic
    return Result(training, whole, similarity, vectors.evaluate_word_analogies(QUESTIONS / "questions-words.txt")[0])


def train_gensim(text: str, output: str, seed: str) -> None:
    """Runs in its own process. `corpus_file` is gensim's fastest way to read."""
    model = Word2Vec(sg=1, vector_size=DIM, epochs=EPOCHS, workers=torch.get_num_threads(), seed=int(seed))
    model.build_vocab(corpus_file=text)
    started = time.perf_counter()
    model.train(corpus_file=text, total_words=model.corpus_total_words, epochs=EPOCHS)
    print(f"Trained in {time.perf_counter() - started} s,")
    model.wv.save_word2vec_format(output, binary=True)


def timed(command: list[str | Path], threads: int | None = None) -> tuple[float, float]:
    result = run_command(command, threads=threads)
    return float(re.findall(r"in ([\d.]+) s,", result.output)[-1]), result.seconds


def gensim(text: Path, seed: int) -> Result:
    output = text.with_name("gensim.bin")
    flags: list[str | Path] = ["embed", "gensim", "--run-gensim", text, output, str(seed)]
    return scored(output, *timed([sys.executable, "-m", "tools.bench", *flags]))


def ours(text: Path, options: list[str], seed: int, threads: int | None = None, copies: int = 1) -> Result:
    """With several copies at once, the times are the slowest one's, divided by their number."""
    outputs = [text.with_name(f"ours{number}.bin") for number in range(copies)]
    commands = [
        [NMT_EMBED, f"input={text}", f"output={one}", f"dim={DIM}", f"seed={seed}", *options] for one in outputs
    ]
    with ThreadPoolExecutor(copies) as pool:
        training, whole = max(pool.map(partial(timed, threads=threads), commands))
    return scored(outputs[0], training / copies, whole / copies)


def compare(systems: dict[str, Callable[[int], Result]], seeds: list[int]) -> None:
    """Speedups are relative to the first system."""
    results = defaultdict(list)
    for seed in seeds:
        for name, measure in systems.items():
            results[name].append(measure(seed))
            print(f"seed {seed}, {name}: {results[name][-1]}", flush=True)
    rows, firsts = [], None
    for name, runs in results.items():
        trainings, wholes, similarities, analogies = zip(*runs, strict=True)
        times = statistics.median(trainings), statistics.median(wholes)
        firsts = firsts or times
        speeds = [f"{own:.1f} s ({first / own:.2f}×)" for own, first in zip(times, firsts, strict=True)]
        each = ", ".join(f"{one:.3f}" for one in similarities)
        rows.append(
            [name, *speeds, f"{statistics.mean(similarities):.3f} ({each})", f"{statistics.mean(analogies):.1%}"]
        )
    print_table(["", "training", "whole command", "WordSim-353", "analogies"], rows)


def write_english(path: Path) -> None:
    lines = (line for source in sorted(ENGLISH.glob("*.gz")) for line in read_lines(str(source)))
    write_lines(path, (" ".join(re.findall("[a-z]+", line.lower())) for line in lines))
    print(f"{len(path.read_text().split()):,} words of text")


def count_many_words(folder: Path, kept: int, options: list[str]) -> None:
    """Each of `kept` words occurs five times, as many words occur once, and a third of the text follows Zipf's law."""
    random = np.random.default_rng(0)
    frequent = (kept ** random.random(3 * kept)).astype(np.int64) - 1
    tokens = random.permutation(np.concatenate([np.arange(kept).repeat(5), kept + np.arange(kept), frequent]))
    lines = (tokens[start : start + 20].tolist() for start in range(0, len(tokens), 20))
    text = write_lines(folder / "many", (" ".join(f"word{token}" for token in line) for line in lines))
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    result = run_command([NMT_EMBED, f"input={text}", "method=swivel", f"swivel.shards={folder / 'shards'}", *options])
    print(result.output, end="")
    sizes = result.peak_megabytes * 2**20, sum(path.stat().st_size for path in (folder / "shards").iterdir())
    row = [f"{len(tokens):,}", f"{result.seconds:.0f}", *(f"{size / 1e9:.2f}" for size in sizes)]
    print_table(["words of text", "seconds", "memory, GB", "shards, GB"], [row])


def run(args: Namespace, work: Path) -> None:
    if args.run_gensim:
        return train_gensim(*args.run_gensim)
    print(processor())
    if args.part == "count":
        return count_many_words(work, args.words, args.options)
    write_english(text := work / "english")

    def system(*options: str, threads: int | None = None, copies: int = 1) -> Callable[[int], Result]:
        return partial(ours, text, [*options, *args.options], threads=threads, copies=copies)

    parts: dict[str, dict[str, Callable[[int], Result]]] = {
        "gensim": {"gensim": partial(gensim, text), "skip-gram": system(), "Swivel": system("method=swivel")},
        "ranks": {
            "one rank": system(threads=1),
            "two ranks": system("devices=2", threads=1),
            "two independent runs at once": system(threads=1, copies=2),
        },
    }
    return compare(parts[args.part], args.seeds)
