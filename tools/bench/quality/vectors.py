"""What pretrained vectors do for a model that has only the first 5,000 pairs of Multi30k.

The other 24,000 pairs serve as plain text, each language on lines of its own. Finished runs are not repeated.
"""

import argparse
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.bench.measure import MULTI30K, NMT_EMBED, overrides, print_table, processor, run
from tools.bench.peers.training import read_lines
from tools.bench.quality.multi30k import TEST, VAL, score, train

PAIRS = 5000


def prepare(folder: Path) -> dict[str, list[str]]:
    """Trains the vectors, and returns each variant's keys."""
    folder.mkdir(parents=True, exist_ok=True)
    for language in ("en", "de"):
        lines = read_lines(MULTI30K / f"train.{language}")[:PAIRS]
        (folder / f"train.{language}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    data = overrides({"data.train.src": folder / "train.en", "data.train.tgt": folder / "train.de"})
    if not (folder / "vocabulary/config.json").exists():
        train([*data, "train.max_steps=1", "train.log_every=1", "train.valid_metric=loss"], folder / "vocabulary")
    data.append(f"data.tokenizer={folder / 'vocabulary/tokenizer.model'}")
    captions, pieces = f"input=[{MULTI30K / 'train.en'},{MULTI30K / 'train.de'}]", f"tokenizer={folder / 'vocabulary'}"
    general = f"input=[{','.join(map(str, sorted(MULTI30K.with_name('english').glob('*.gz'))))}]"
    for name, keys in {
        "skipgram": [captions, pieces, "min_count=1", "epochs=20"],
        "swivel": [captions, pieces, "min_count=1", "method=swivel"],
        "words": [general, "split=words", "lowercase=true"],
    }.items():
        if not (folder / f"{name}.bin").exists():
            run([NMT_EMBED, *keys, f"output={folder / name}.bin"])
    return {
        "none": data,
        "skip-gram, pieces of the captions": [*data, f"vectors.src={folder / 'skipgram.bin'}"],
        "the same, frozen": [*data, f"vectors.src={folder / 'skipgram.bin'}", "vectors.freeze=true"],
        "Swivel, pieces of the captions": [*data, f"vectors.src={folder / 'swivel.bin'}"],
        "skip-gram, words of other English": [*data, f"vectors.src={folder / 'words.bin'}"],
    }


def result(keys: list[str], out: Path) -> list[float]:
    if not (saved := out / "result.json").exists():
        loss = train(keys, out, threads=1).valid_loss
        saved.write_text(json.dumps([loss, score(out, VAL, threads=1), score(out, TEST, threads=1)]))
    return list(json.loads(saved.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/quality_vectors"))
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side, each on one thread")
    flags = parser.parse_args()
    print(processor())
    variants, rows = prepare(flags.folder), []
    with ThreadPoolExecutor(flags.jobs) as pool:
        runs = {
            (name, seed): pool.submit(
                result,
                [*keys, f"train.max_epochs={flags.epochs}", f"seed={seed}"],
                flags.folder / f"variant{number}-epochs{flags.epochs}-seed{seed}",
            )
            for seed in flags.seeds
            for number, (name, keys) in enumerate(variants.items())
        }
    for name in variants:
        losses, *splits = zip(*(runs[name, seed].result() for seed in flags.seeds), strict=True)
        scores = [f"{statistics.mean(bleus):.1f} ({', '.join(f'{one:.1f}' for one in bleus)})" for bleus in splits]
        rows.append([name, f"{statistics.mean(losses):.2f}", *scores])
    print_table(["vectors", "validation loss", "val BLEU", "test BLEU"], rows)


if __name__ == "__main__":
    main()
