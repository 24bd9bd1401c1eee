"""Compare pretrained models with transformers in fp32: their logits, and the outputs of greedy and beam search.

Each library tokenizes the text itself, nmt with raw=true. Logits are compared over 16 lines, and outputs for the first
model only. Differing outputs are printed. Two causes are expected: transformers removes a space before "...", and its
beam search stops once four hypotheses have ended, while nmt waits for the leading one.

No published Marian checkpoint has been compared. To do so: --models Helsinki-NLP/opus-mt-en-de --prefix ""
"""

from argparse import Namespace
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
from nmt.formats.model_folder import load_spec, read_tensors
from nmt.formats.resolve import find_model
from tools.bench.measure import NTREX, flag, print_table, processor

transformers: Any = import_module("transformers")  # hidden from mypy, which would check all of it

_LINES_FOR_LOGITS, _BATCH_SIZE, _MAX_TOKENS = 16, 8, 256
_NO_LABEL = -100
FLAGS = [
    flag("--text", NTREX / "news.en"),
    flag("--models", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"], "hub names or folders"),
    flag("--prefix", "translate English to German: ", "goes before each line to search"),
    flag("--lines", 200),
]


def load_theirs(folder: Path) -> tuple[Any, Any]:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def logit_difference(folder: Path, pairs: Sequence[tuple[str, str]], languages: tuple[str, str] | None = None) -> float:
    """The largest over one padded batch. `languages` are in the model's own codes."""
    sources, targets = map(list, zip(*pairs, strict=True))
    theirs, tokenizer = load_theirs(folder)
    if languages:
        tokenizer.src_lang, tokenizer.tgt_lang = languages
    labels = tokenizer(text_target=targets, padding=True, return_tensors="pt")
    inputs, is_real = tokenizer(sources, padding=True, return_tensors="pt"), labels.attention_mask.bool()
    expected = theirs(**inputs, labels=labels.input_ids.masked_fill(~is_real, _NO_LABEL)).logits[is_real]
    del theirs

    spec = load_spec(folder)
    model = spec.build_with(read_tensors(folder, spec)).eval()
    ours = spec.tokenizers.in_languages(*languages or (None, None))
    sides = ((ours.source, sources), (ours.target, targets))
    stored = TokenPairs(*(Sentences.from_ids(side.encode(texts), side.vocabulary) for side, texts in sides))
    batch = stored.batch(np.arange(len(pairs)), torch.device("cpu"))
    hidden = model.decode(batch.target, batch.target_mask, model.encode(batch.source, batch.source_mask)).hidden
    assert isinstance(model.head, nmt.SoftmaxHead)
    logits = F.linear(hidden[batch.target_mask], model.head.weight, model.head.bias)
    return float((logits - expected).abs().max())


def count_same_outputs(folder: Path, lines: list[str], beam: int) -> int:
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
        ours = translator.translate(lines, beam=beam, max_output_length=_MAX_TOKENS, raw=True)
    theirs, tokenizer = load_theirs(folder)
    options = {"num_beams": beam, "max_new_tokens": _MAX_TOKENS, "do_sample": False}
    options |= {"length_penalty": 1, "early_stopping": True} if beam > 1 else {}
    order, same = sorted(range(len(lines)), key=lambda row: len(lines[row])), 0
    for start in range(0, len(order), _BATCH_SIZE):
        rows = order[start : start + _BATCH_SIZE]
        ids = theirs.generate(**tokenizer([lines[row] for row in rows], padding=True, return_tensors="pt"), **options)
        for row, text in zip(rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True):
            same += ours[row] == text.strip()
            if ours[row] != text.strip():
                print(f"  line {row + 1}, ours:   {ours[row]}\n  line {row + 1}, theirs: {text}")
    return same


def run(args: Namespace, work: Path) -> None:
    transformers.logging.disable_progress_bar()
    lines = [line.strip() for line in args.text.read_text("utf-8").split("\n") if line.strip()][: args.lines]
    print(f"{processor()}, transformers {transformers.__version__}")
    pairs = [(line, line) for line in lines[:_LINES_FOR_LOGITS]]
    differences = ([name, f"{logit_difference(find_model(name), pairs):.1e}"] for name in args.models)
    print_table(["model", "largest logit difference"], differences)
    folder, sources = find_model(args.models[0]), [args.prefix + line for line in lines]
    rows = [[beam, f"{count_same_outputs(folder, sources, beam)} of {len(lines)}"] for beam in (1, 4)]
    print()
    print_table(["beam", f"identical outputs of {args.models[0]}"], rows)
