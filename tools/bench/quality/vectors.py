"""Measure what pretrained vectors do for transformer_small when it has only the first 5,000 pairs of Multi30k.

The in-domain vectors are of the model's own pieces, and are trained on all 29,000 captions of each language as plain
text. That is a favorable case, since the two languages say the same things. The other vectors are of words, from
english/*.gz in the data folder. Finished runs are not repeated.
"""

from argparse import Namespace
from pathlib import Path

from tools.bench.measure import (
    DATA,
    MULTI30K,
    NMT_EMBED,
    flag,
    overrides,
    processor,
    read_stripped,
    run_command,
    write_lines,
)
from tools.bench.quality.multi30k import TEST, VAL, train
from tools.bench.quality.variants import compare

PAIRS = 5000
FLAGS = [
    flag("--folder", Path("runs/quality_vectors")),
    flag("--epochs", 20),
    flag("--seeds", [1, 2]),
    flag("--jobs", 2, "runs at once, each on one thread"),
]


def prepare(folder: Path) -> dict[str, list[str]]:
    """Trains the vectors, and returns each variant's options."""
    folder.mkdir(parents=True, exist_ok=True)
    for language in ("en", "de"):
        write_lines(folder / f"train.{language}", read_stripped(MULTI30K / f"train.{language}")[:PAIRS])
    data = overrides({"data.train.src": folder / "train.en", "data.train.tgt": folder / "train.de"})
    if not (folder / "vocabulary/config.json").exists():
        train([*data, "train.max_steps=1", "train.log_every=1", "train.valid_metric=loss"], folder / "vocabulary")
    data.append(f"data.tokenizer={folder / 'vocabulary/tokenizer.model'}")
    captions, pieces = f"input=[{MULTI30K / 'train.en'},{MULTI30K / 'train.de'}]", f"tokenizer={folder / 'vocabulary'}"
    general = f"input=[{','.join(map(str, sorted(DATA.glob('english/*.gz'))))}]"
    for name, options in {
        "skipgram": [captions, pieces, "min_count=1", "epochs=20"],
        "swivel": [captions, pieces, "min_count=1", "method=swivel"],
        "words": [general, "split=words", "lowercase=true"],
    }.items():
        if not (folder / f"{name}.bin").exists():
            run_command([NMT_EMBED, *options, f"output={folder / name}.bin"])
    return {
        "none": data,
        "skip-gram, pieces of the captions": [*data, f"vectors.src={folder / 'skipgram.bin'}"],
        "the same, frozen": [*data, f"vectors.src={folder / 'skipgram.bin'}", "vectors.freeze=true"],
        "Swivel, pieces of the captions": [*data, f"vectors.src={folder / 'swivel.bin'}"],
        "skip-gram, words of other English": [*data, f"vectors.src={folder / 'words.bin'}"],
    }


def run(args: Namespace, work: Path) -> None:
    print(processor())
    variants = {name: [*options, f"train.max_epochs={args.epochs}"] for name, options in prepare(args.folder).items()}
    compare(variants, args.seeds, args.folder, args.jobs, (VAL, TEST))
