"""Small versions of the files and models that the manual assumes its reader has. Add new ones to these tables."""

import re
import struct
from collections import Counter
from itertools import permutations

from manual_pages import ROOT

from tools.demo_data import distinct_pairs

_PAIRS = distinct_pairs(44)
_TRAIN, _TEST = _PAIRS[:40], _PAIRS[40:]


def _lines(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def _english(pairs):
    return _lines(english for english, _ in pairs)


def _german(pairs):
    return _lines(german for _, german in pairs)


def _tsv(pairs):
    return _lines(map("\t".join, pairs))


def _bpe(text):
    return re.sub(rb"([a-z]{3})([a-z]{3})", rb"\1@@ \2", text)


def _labels(pairs, label):
    return _lines(" ".join(map(label, english.split())) for english, _ in pairs)


def _pos(word):
    return "DET" if word.lower() in ("a", "the") else "X"


def _case(word):
    return "lower" if word.islower() else "upper"


def _faulty(pairs):
    """The English sentences, with a lowercase first letter as their error."""
    return _lines(english[0].lower() + english[1:] for english, _ in pairs)


def _m2(pairs):
    both = zip(_faulty(pairs).decode().splitlines(), pairs, strict=True)
    edit = "A 0 1|||R:OTHER|||{}|||REQUIRED|||-NONE-|||0"
    return _lines(f"S {source}\n{edit.format(english.split()[0])}\n" for source, (english, _) in both)


_WORDS = Counter(_english(_TRAIN).decode().split()).most_common(8)
_DOGS = _lines(["The dog runs in London and the cat sleeps in Paris ."] * 5)

# File names and their content. Names that end in .gz are compressed.
FILES = {
    "train.en data/multi30k/train.en plain.en sentences.txt news.txt.gz train.tgt": _english(_TRAIN),
    "data/gec/clean.txt data/gec/real.tgt": _english(_TRAIN),
    "train.de data/multi30k/train.de plain.de": _german(_TRAIN),
    "test.en val.en data/multi30k/val.en data/multi30k/test_2016_flickr.en dev.tgt": _english(_TEST),
    "test.de val.de data/multi30k/val.de data/multi30k/test_2016_flickr.de": _german(_TEST),
    "news.de mono.de hyp.de": _german(_TEST),
    "train.bpe.en": _bpe(_english(_TRAIN)),
    "train.bpe.de": _bpe(_german(_TRAIN)),
    "test.bpe.en": _bpe(_english(_TEST)),
    "train.pos": _labels(_TRAIN, _pos),
    "train.case": _labels(_TRAIN, _case),
    "test.pos": _labels(_TEST, _pos),
    "test.case": _labels(_TEST, _case),
    "terms.tsv": _tsv([("baker", "Bäcker"), ("teacher", "Lehrerin"), ("euros", "Euro")]),
    "train.tsv real.tsv corpus.tsv corpus.tsv.gz crawl.tsv.gz en-de.tsv en-zh.tsv en-zh.train.tsv.gz": _tsv(_TRAIN),
    "test.tsv dev.tsv en-zh.dev.tsv": _tsv(_TEST),
    "train.src data/gec/real.src": _faulty(_TRAIN),
    "test.src dev.src essay.txt jfleg/test.src": _faulty(_TEST),
    "jfleg/test.ref0 jfleg/test.ref1 jfleg/test.ref2 jfleg/test.ref3": _english(_TEST),
    "train.m2": _m2(_TRAIN),
    "dev.m2 test.m2 test.out.m2": _m2(_TEST),
    "news.en": _english(_TRAIN) + _DOGS,
    "glove.txt": _lines(["dog 0.1 0.2", "cat 0.2 0.1"]),
    "vocab.txt": _lines(f"{word} {count}" for word, count in _WORDS),
    "cooccurrence.bin": b"".join(struct.pack("iid", *pair, 2) for pair in permutations(range(1, len(_WORDS) + 1), 2)),
    "wordsim353.tsv": _lines(["dog\tcat\t8", "London\tParis\t7", "dog\tParis\t1"]),
    "questions-words.txt": _lines([": animals", "dog runs cat sleeps"]),
    "memory_model.py": (ROOT / "examples" / "memory_model.py").read_bytes(),
    "t5_memory.py": (ROOT / "examples" / "t5_memory.py").read_bytes(),
}

# Model folders and the commands that make them, which may use any other fixture.
MODELS = {
    "runs/ende": "nmt-train data.train.path=train.tsv out=runs/ende",
    "runs/universal": "nmt-train data.train.path=train.tsv model=universal_tiny out=runs/universal "
    "data.tokenizer=runs/ende/tokenizer.model",
    "runs/deen": "cp -r runs/ende runs/deen",
    "runs/gec": "nmt-train recipe=gec data.train.clean=sentences.txt train.max_epochs=2 out=runs/gec",
}

# Hub names and their checkpoints from pretrained.py or multilingual.py. A local folder takes precedence over the hub.
PRETRAINED = {
    "google-t5/t5-small": "t5",
    "Helsinki-NLP/opus-mt-en-de": "marian",
    "facebook/nllb-200-distilled-600M": "nllb",
}
