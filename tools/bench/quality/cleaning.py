"""Mix bad pairs into a clean corpus, run nmt-clean on it, and count what it keeps of each kind.

The bad pairs are made from the good ones, in equal shares of each kind. They are put at random places, but a duplicate
comes after its original. The overlaps are Multi30k's validation and test pairs.

--train then trains the tutorial's model on the dirty and the cleaned corpus, and scores it on Multi30k's test set.
--stream times the command on that many pairs, in which numbers make each repeat of the corpus distinct. --hashes fills
the store of duplicates alone, in a process of its own. Memory is the peak sum over the command's processes.
"""

import random
import subprocess
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from shutil import copytree

import psutil

import nmt
from nmt.data.corpus import read_pairs
from nmt.io.lines import read_lines
from nmt.io.pairs import Pair
from tools.bench.measure import (
    DATA,
    MULTI30K,
    NTREX,
    flag,
    overrides,
    print_table,
    processor,
    read_aligned,
    read_stripped,
    run_command,
    write_lines,
)
from tools.bench.quality.multi30k import TEST, VAL, score, train

FLAGS = [
    flag("--corpus", [MULTI30K / "train.en", MULTI30K / "train.de"], "one file of pairs, or two aligned files"),
    flag("--foreign", [NTREX / "news.zh", DATA / "ua-gec" / "train.tgt.gz"], "text in other languages"),
    flag("--noise", 1.0, "bad pairs for each good one"),
    flag("--seed", 0),
    flag("--options", [], "more options for nmt-clean"),
    flag("--train", None, "train on the dirty and the cleaned corpus", action="store_true"),
    flag("--clean-model", None, "with --train, a model of the clean corpus, to spare training one"),
    flag("--stream", 0, "pairs to time the command on"),
    flag("--hashes", 0, "hashes to put in the store of duplicates"),
]
_TUTORIAL = ["model=transformer_small", "train.max_epochs=4"]
_TEST_SETS = [[str(MULTI30K / f"{name}.{language}") for language in ("en", "de")] for name in (VAL, TEST)]
_PAGE_JUNK = (
    '<div class="post-{n}"><p>{text}</p></div>',
    '<li><a href="/page/{n}.html">{word}</a></li>',
    ".{word}-{n} {{ margin: 0 auto; color: #333; }}",
    "var {word}{n} = document.getElementById('{word}');",
    "https://www.example.com/{word}/{n}?ref=home",
    "Home | {word} | Contact | Login | Page {n}",
    "{text}&nbsp;&raquo;&nbsp;{n}",
)
_FILL_STORE = """
import sys, numpy as np
from nmt.data.filters.duplicates import HashSet
store, rng, total = HashSet(), np.random.default_rng(0), int(sys.argv[1])
for start in range(0, total, 4000):
    store.add(rng.integers(2**64, size=min(4000, total - start), dtype=np.uint64))
"""


def noise_makers(pairs: Sequence[Pair], foreign: Sequence[str], rng: random.Random) -> dict[str, Callable[[int], Pair]]:
    """For each kind of noise, a function from a good pair's index to a bad pair."""
    tested = [(source, target) for paths in _TEST_SETS for source, target in read_aligned(paths)]
    by_length = sorted(range(len(pairs)), key=lambda index: (len(pairs[index][1]), rng.random()))
    of_like_length = dict(zip(by_length, by_length[1:] + by_length[-2:-1], strict=True))
    non_ascii = [pair for pair in pairs if not "".join(pair).isascii()]

    def on_a_side(change: Callable[[str], str]) -> Callable[[int], Pair]:
        return lambda i: (change(pairs[i][0]), pairs[i][1]) if rng.randrange(2) else (pairs[i][0], change(pairs[i][1]))

    def cut(fraction: float, end: str = "") -> Callable[[int], Pair]:
        def start(text: str) -> str:
            units, space = (text.split(), " ") if text.count(" ") > 1 else (list(text), "")
            return space.join(units[: max(round(fraction * len(units)), 1)]) + end

        return on_a_side(start)

    def garble(_: int) -> Pair:
        written, read = rng.choice(
            [("utf-8", name) for name in ("latin-1", "cp1252", "cp1251", "mac-roman", "cp437")] + [("cp1252", "utf-8")]
        )
        source, target = (text.encode(written, "replace").decode(read, "replace") for text in rng.choice(non_ascii))
        return source, target

    def page_junk(index: int) -> Pair:
        template, number = rng.choice(_PAGE_JUNK), rng.randrange(1000)
        source, target = (
            template.format(text=text, word=text.split()[-1].strip("."), n=number) for text in pairs[index]
        )
        return source, target

    near_duplicates = [str.lower, str.upper, lambda text: text.replace(" ", "  "), lambda text: text.rstrip(".") + " !"]
    return {
        "duplicate": lambda i: pairs[i],
        "near-duplicate": on_a_side(lambda text: rng.choice(near_duplicates)(text)),
        "copy": lambda i: (pairs[i][0], pairs[i][0]),
        "near-copy": lambda i: (pairs[i][0], pairs[i][0].lower().rsplit(" ", 1)[0]),
        "swapped sides": lambda i: (pairs[i][1], pairs[i][0]),
        "one language": lambda i: (pairs[i][0], rng.choice(pairs)[0]),
        "third language": on_a_side(lambda _: rng.choice(foreign)),
        "mojibake": garble,
        "markup": page_junk,
        "cut to a half": cut(1 / 2),
        "cut to two thirds": cut(2 / 3),
        "cut to a half, with a full stop": cut(1 / 2, "."),
        "shifted by a line": lambda i: (pairs[i][0], pairs[i - 1][1]),
        "random target of like length": lambda i: (pairs[i][0], pairs[of_like_length[i]][1]),
        "overlap": lambda _: rng.choice(tested),
    }


def mix(pairs: Sequence[Pair], foreign: Sequence[str], noise: float, seed: int) -> list[tuple[str, Pair]]:
    """The kind and the text of each pair of the dirty corpus."""
    rng = random.Random(seed)
    makers = noise_makers(pairs, foreign, rng)
    placed = [(float(index), "good", pair) for index, pair in enumerate(pairs)]
    for number in range(round(noise * len(pairs))):
        kind, index = list(makers)[number % len(makers)], rng.randrange(len(pairs))
        placed.append((rng.uniform(index if "duplicate" in kind else 0, len(pairs)), kind, makers[kind](index)))
    return [(kind, pair) for _, kind, pair in sorted(placed)]


def write_sides(folder: Path, name: str, pairs: Callable[[], Iterator[Pair]]) -> dict[str, Path]:
    sides = enumerate(("src", "tgt"))
    return {side: write_lines(folder / f"{name}.{side}", (pair[i] for pair in pairs())) for i, side in sides}


def time_command(files: dict[str, Path], options: Sequence[str], size: int) -> None:
    inputs = overrides({f"data.{side}": path for side, path in files.items()})
    command = [str(Path(sys.executable).with_name("nmt-clean")), *inputs, *options]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children()]))
            time.sleep(0.05)
        if process.returncode:
            sys.exit(process.stderr.read())
    seconds = time.perf_counter() - started
    print(f"{size:,} pairs in {seconds:.1f} s, with start-up: {size / seconds:,.0f} pairs/s, {peak / 2**20:,.0f} MB")


def run(args: Namespace, work: Path) -> None:
    names = ["path"] if len(args.corpus) == 1 else ["src", "tgt"]
    corpus = nmt.CorpusConfig(**dict(zip(names, args.corpus, strict=True)))
    good = [(one[0], one[1]) for one in read_pairs(corpus, "--corpus", "utf-8") if all(one)]
    mixed = mix(good, [line for path in args.foreign for line in read_stripped(path)], args.noise, args.seed)
    dirty = write_sides(work, "dirty", lambda: (pair for _, pair in mixed))
    options = [f"test_sets=[{','.join(path for paths in _TEST_SETS for path in paths)}]", *args.options]
    options += [f"rejected={work / 'rejected.tsv'}"]
    print(processor())
    time_command(dirty, [*options, f"output={work / 'cleaned.tsv'}"], len(mixed))

    totals, reasons = Counter(kind for kind, _ in mixed), {kind: Counter[str]() for kind, _ in sorted(mixed)}
    for line in read_lines(str(work / "rejected.tsv")):
        *_, reason, number = line.split("\t")
        reasons[mixed[int(number) - 1][0]][reason] += 1
    rows = []
    for kind, found in reasons.items():
        shares = ", ".join(f"{reason} {n / totals[kind]:.1%}" for reason, n in found.most_common(3))
        rows.append([kind, f"{totals[kind]:,}", f"{1 - found.total() / totals[kind]:.1%}", shares])
    print_table(["kind", "pairs", "kept", "main reasons"], sorted(rows, key=lambda row: row[0] != "good"))

    if args.stream:

        def repeats() -> Iterator[Pair]:
            numbered = ((f"{n} {source}", f"{n} {target}") for n in count(1) for _, (source, target) in mixed)
            return islice(numbered, args.stream)

        time_command(write_sides(work, "stream", repeats), [*options, f"output={work / 'stream.tsv'}"], args.stream)
    if args.hashes:
        result = run_command([sys.executable, "-c", _FILL_STORE, str(args.hashes)])
        print(f"{args.hashes:,} hashes stored in {result.seconds:.0f} s, {result.peak_megabytes:,.0f} MB")
    if args.train:
        corpora: dict[str, Mapping[str, object]] = {
            "clean": write_sides(work, "clean", lambda: iter(good)),
            "dirty": dirty,
            "cleaned": {"src": "null", "tgt": "null", "path": work / "cleaned.tsv"},
        }
        print_table(["corpus", "BLEU"], ([name, _bleu(name, files, args, work)] for name, files in corpora.items()))


def _bleu(name: str, files: Mapping[str, object], args: Namespace, work: Path) -> str:
    if name == "clean" and args.clean_model:
        copytree(args.clean_model, work / name)  # scoring writes into the folder
    else:
        train([*_TUTORIAL, *overrides({f"data.train.{side}": path for side, path in files.items()})], work / name)
    return f"{score(work / name, TEST):.2f}"
