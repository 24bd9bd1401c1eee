"""Compare pretrained models with transformers in fp32: their logits, and the output of greedy and beam search.

python tools/compare_pretrained.py --text news.en
"""

import argparse
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import nmt
from nmt.data.batch import TokenPairs
from nmt.data.store import Sentences
from nmt.formats.model_folder import load_spec, read_weights
from nmt.formats.resolve import find_model
from tools.bench.measure import processor

transformers: Any = import_module("transformers")  # out of mypy's sight, which would read all of it

MODELS = ("google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn")
_LINES_FOR_LOGITS, _LINES_IN_A_BATCH, _MOST_TOKENS = 16, 8, 256
_NO_LABEL = -100


def load_theirs(folder: Path) -> tuple[Any, Any]:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def logit_difference(folder: Path, pairs: Sequence[tuple[str, str]]) -> float:
    """The largest over one padded batch. Each library tokenises the text itself."""
    sources, targets = map(list, zip(*pairs, strict=True))
    theirs, tokenizer = load_theirs(folder)
    labels = tokenizer(text_target=targets, padding=True, return_tensors="pt")
    inputs, is_real = tokenizer(sources, padding=True, return_tensors="pt"), labels.attention_mask.bool()
    expected = theirs(**inputs, labels=labels.input_ids.masked_fill(~is_real, _NO_LABEL)).logits[is_real]
    del theirs

    spec = load_spec(folder)
    read_weights(folder, model := spec.build_empty().eval())
    sides = ((spec.tokenizers.source, sources), (spec.tokenizers.target, targets))
    stored = TokenPairs(*(Sentences.from_ids(side.encode(texts), side.vocabulary) for side, texts in sides))
    batch = stored.batch(np.arange(len(pairs)), torch.device("cpu"))
    hidden = model.decode(batch.target, batch.target_mask, model.encode(batch.source, batch.source_mask)).hidden
    assert isinstance(model.head, nmt.SoftmaxHead)
    logits = F.linear(hidden[batch.target_mask], model.head.weight, model.head.bias)
    return float((logits - expected).abs().max())


def count_same_outputs(folder: Path, lines: list[str], beam: int) -> int:
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
        ours = translator.translate(lines, beam=beam, max_output_length=_MOST_TOKENS, raw=True)
    theirs, tokenizer = load_theirs(folder)
    options = {"num_beams": beam, "max_new_tokens": _MOST_TOKENS, "do_sample": False}
    options |= {"length_penalty": 1, "early_stopping": True} if beam > 1 else {}
    order, same = sorted(range(len(lines)), key=lambda row: len(lines[row])), 0
    for start in range(0, len(order), _LINES_IN_A_BATCH):
        rows = order[start : start + _LINES_IN_A_BATCH]
        ids = theirs.generate(**tokenizer([lines[row] for row in rows], padding=True, return_tensors="pt"), **options)
        for row, text in zip(rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True):
            same += ours[row] == text.strip()
            if ours[row] != text.strip():
                print(f"  line {row + 1}, ours:   {ours[row]}\n  line {row + 1}, theirs: {text}")
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(os.environ.get("NMT_DATA", "data"), "ntrex", "news.en"))
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders; the first also searches")
    parser.add_argument("--prefix", default="translate English to German: ", help="put before each line to search")
    parser.add_argument("--lines", type=int, default=200)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    lines = [line.strip() for line in arguments.text.read_text("utf-8").split("\n") if line.strip()][: arguments.lines]
    print(f"{processor()}, transformers {transformers.__version__}")
    pairs = [(line, line) for line in lines[:_LINES_FOR_LOGITS]]
    for name in arguments.models:
        print(f"{name}: largest logit difference {logit_difference(find_model(name), pairs):.1e}", flush=True)
    for beam in (1, 4):
        same = count_same_outputs(find_model(arguments.models[0]), [arguments.prefix + line for line in lines], beam)
        print(f"{arguments.models[0]}, beam {beam}: {same} of {len(lines)} lines match ({same / len(lines):.1%})")


if __name__ == "__main__":
    main()
