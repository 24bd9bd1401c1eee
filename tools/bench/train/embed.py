"""nmt-embed's speed and quality: against gensim, on two ranks against one, and counting 3 million words.

The corpus is the English text under NMT_DATA, as lower-cased runs of a to z. gensim scores every file of vectors.
"""

import argparse
import re
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from gensim.models import KeyedVectors, Word2Vec

from nmt.io.lines import read_lines
from tools.bench.measure import MULTI30K, NMT_EMBED, print_table, processor, run

DIM, EPOCHS = 100, 5  # skip-gram's other defaults are gensim's too
ENGLISH, QUESTIONS = MULTI30K.with_name("english"), MULTI30K.with_name("word-eval")


class Result(NamedTuple):
    training: float  # seconds
    whole: float  # with the start, the counting and the writing
    similarity: float
    analogies: float


def scored(path: Path, training: float, whole: float) -> Result:
    vectors = KeyedVectors.load_word2vec_format(path, binary=True)
    similarity = vectors.evaluate_word_pairs(QUESTIONS / "wordsim353.tsv")[1].statistic
    return Result(training, whole, similarity, vectors.evaluate_word_analogies(QUESTIONS / "questions-words.txt")[0])


def train_gensim(text: str, output: str, seed: str) -> None:
    """In a process of its own. `corpus_file` is gensim's fastest way to read."""
    model = Word2Vec(sg=1, vector_size=DIM, epochs=EPOCHS, workers=torch.get_num_threads(), seed=int(seed))
    model.build_vocab(corpus_file=text)
    started = time.perf_counter()
    model.train(corpus_file=text, total_words=model.corpus_total_words, epochs=EPOCHS)
    print(f"Trained in {time.perf_counter() - started} s,")
    model.wv.save_word2vec_format(output, binary=True)


def timed(command: list[str | Path], threads: int | None = None) -> tuple[float, float]:
    finished = run(command, threads=threads)
    return float(re.findall(r"in ([\d.]+) s,", finished.output)[-1]), finished.seconds


def gensim(text: Path, seed: int) -> Result:
    output = text.with_name("gensim.bin")
    return scored(output, *timed([sys.executable, __file__, "--as-gensim", text, output, str(seed)]))


def ours(text: Path, keys: list[str], seed: int, threads: int | None = None, copies: int = 1) -> Result:
    """Copies run side by side, and the slowest one's times are divided among them."""
    outputs = [text.with_name(f"ours{number}.bin") for number in range(copies)]
    commands = [[NMT_EMBED, f"input={text}", f"output={one}", f"dim={DIM}", f"seed={seed}", *keys] for one in outputs]
    with ThreadPoolExecutor(copies) as pool:
        training, whole = max(pool.map(partial(timed, threads=threads), commands))
    return scored(outputs[0], training / copies, whole / copies)


def compare(systems: dict[str, Callable[[int], Result]], seeds: list[int]) -> None:
    """The systems take turns. Times are medians, and scores are means. Speeds are ratios to the first system's."""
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
    path.write_text("".join(" ".join(re.findall("[a-z]+", line.lower())) + "\n" for line in lines))
    print(f"{len(path.read_text().split()):,} words of text")


def count_many_words(folder: Path, kept: int, keys: list[str]) -> None:
    """Each of `kept` words occurs five times, as many words occur once, and a third of the text follows Zipf's law."""
    random = np.random.default_rng(0)
    frequent = (kept ** random.random(3 * kept)).astype(np.int64) - 1
    tokens = random.permutation(np.concatenate([np.arange(kept).repeat(5), kept + np.arange(kept), frequent]))
    with (folder / "many").open("w") as file:
        for start in range(0, len(tokens), 20):
            file.write(" ".join(f"word{token}" for token in tokens[start : start + 20].tolist()) + "\n")
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    finished = run(
        [NMT_EMBED, f"input={folder / 'many'}", "method=swivel", f"swivel.shards={folder / 'shards'}", *keys]
    )
    size = sum(path.stat().st_size for path in (folder / "shards").iterdir())
    print(
        f"{finished.output}{len(tokens):,} words of text, with at most 64 open files: {finished.seconds:.0f} s, ",
        end="",
    )
    print(f"{finished.peak_megabytes * 2**20 / 1e9:.2f} GB of memory, {size / 1e9:.2f} GB of shards")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gensim", "ranks", "count"])
    parser.add_argument("keys", nargs="*", help="more keys for nmt-embed, such as method=swivel")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--words", type=int, default=3_000_000, help="that the generated corpus keeps")
    flags = parser.parse_args()
    print(processor())
    with TemporaryDirectory() as scratch:
        if flags.part == "count":
            return count_many_words(Path(scratch), flags.words, flags.keys)
        write_english(text := Path(scratch, "english"))

        def system(*keys: str, threads: int | None = None, copies: int = 1) -> Callable[[int], Result]:
            return partial(ours, text, [*keys, *flags.keys], threads=threads, copies=copies)

        parts: dict[str, dict[str, Callable[[int], Result]]] = {
            "gensim": {"gensim": partial(gensim, text), "skip-gram": system(), "Swivel": system("method=swivel")},
            "ranks": {
                "one rank": system(threads=1),
                "two ranks": system("devices=2", threads=1),
                "two separate runs at once": system(threads=1, copies=2),
            },
        }
        return compare(parts[flags.part], flags.seeds)


if __name__ == "__main__":
    train_gensim(*sys.argv[2:]) if sys.argv[1:2] == ["--as-gensim"] else main()
