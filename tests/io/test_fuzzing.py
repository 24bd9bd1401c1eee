"""Whatever a file holds, its reader gives a result or a one-line UserError, in time."""

import struct
import time
from functools import cache

import numpy as np
import pytest
from fuzzing import fuzz, outcome, spoil_bytes, swap_field, swap_json_value
from helpers import MODELS, PAIRS, without_checksums, write_lines
from memory_model import MemoryModel
from pretrained import copy_of, edit_json

import nmt
from nmt.data.corpus import read_entries
from nmt.data.tokenizers.training import train_tokenizers
from nmt.embed.evaluation import VectorSpace, read_analogies, read_similarity_pairs
from nmt.embed.swivel.glove import import_glove
from nmt.formats.model_folder import ModelSpec, load_spec, save_spec
from nmt.io.m2 import format_m2, read_m2
from nmt.io.tensors import write_tensors
from nmt.io.word_vectors import Vectors, read_vectors, write_vectors
from nmt.metrics.config import ScoreConfig
from nmt.metrics.score_files import score_files
from nmt.models.weights import distinct_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Recommended. pip install sacremoses")

M2 = """S He go to the the school .
A 1 2|||R:VERB|||goes||went|||REQUIRED|||-NONE-|||0
A 3 5|||U:DET|||-NONE-|||REQUIRED|||-NONE-|||0
A 6 6|||M:ADV|||every day|||REQUIRED|||-NONE-|||1

S Schön so .
A -1 -1|||noop|||-NONE-|||REQUIRED|||-NONE-|||0

S No edits
"""
VECTORS = Vectors(["man", "woman", "king", "queen", "李"], np.random.default_rng(0).normal(size=(5, 3)).astype("f4"))
JSON_MUTATIONS = (swap_json_value, swap_json_value, swap_json_value, swap_field, spoil_bytes)
ARCHITECTURES = ["transformer", "transformer-distance-copy", "transformer-rotary-gated", "lstm", "gru"]
ARCHITECTURES += ["universal", "universal-convolution", "universal-act", "custom"]


class FixedSizeModel(MemoryModel):
    """What users' code does with its arguments is not ours to check."""

    def __init__(self, source, target, joint, name="", sizes=()):
        super().__init__(source, target, joint, width=16, slots=3)


CONFIGS = MODELS | {"custom": nmt.CustomConfig(FixedSizeModel, name="a", sizes=[1, 2])}


def test_the_check_fails_on_a_crash_a_long_message_and_a_hang():
    def reject():
        raise nmt.UserError("two\nlines")

    with pytest.raises(ZeroDivisionError):
        outcome(lambda: 1 / 0)
    with pytest.raises(AssertionError, match="not one line"):
        outcome(reject)
    with pytest.raises(AssertionError, match="no answer within"):
        outcome(lambda: time.sleep(5), seconds=0.01)


def test_m2(tmp_path):
    (path := tmp_path / "gold.m2").write_text(M2, "utf-8")

    def correct_and_score():
        sentences = list(read_m2(str(path)))
        "".join(map(format_m2, sentences))
        hypotheses = write_lines(tmp_path / "hyp", [sentence.corrected()[-1] for sentence in sentences])
        for metric in ("m2", "gleu"):
            assert 0 <= score_files(ScoreConfig(hyp=hypotheses, ref=[str(path)], metric=metric))[0].score <= 100

    fuzz(path, correct_and_score, 60)


@pytest.mark.parametrize(
    "content",
    ['src\ttgt\na "b"\tc\n1\t2\n', 'src,tgt\n"a, ""b""",c\n1,2\n', '{"src": "a", "tgt": "b", "id": 1}\n' * 2],
    ids=["tsv", "csv", "jsonl"],
)
def test_tables_of_pairs(tmp_path, content):
    (path := tmp_path / "pairs").write_text(content)
    fuzz(path, lambda: list(read_entries(nmt.CorpusConfig(path=str(path)), "data.train", "utf-8")), 100)


@pytest.mark.parametrize("name", ["word2vec.txt", "glove.txt", "word2vec.bin", "word2vec.bin.gz"])
def test_vectors(tmp_path, name):
    write_vectors(str(path := tmp_path / name), *VECTORS.table.shape, zip(*VECTORS, strict=True))
    if name == "glove.txt":
        path.write_bytes(path.read_bytes().partition(b"\n")[2])

    def read():
        words, table = read_vectors(str(path))
        assert len(words) == len(table) > 0 and np.isfinite(table).all()

    fuzz(path, read, 150)


@pytest.mark.parametrize("name", ["vocab", "cooccurrences"])
def test_glove(tmp_path, name):
    vocabulary = write_lines(tmp_path / "vocab", [f"{word} {9 - index}" for index, word in enumerate(VECTORS.words)])
    records = [struct.pack("<iid", row, column, row / column) for row in range(1, 5) for column in (1, 5)]
    (cells := tmp_path / "cooccurrences").write_bytes(b"".join(records))
    config = nmt.EmbedConfig(swivel=nmt.SwivelConfig(glove_vocab=vocabulary, glove_counts=str(cells)), memory_mb=1)

    def read():
        words, _, parts = import_glove(config, tmp_path)
        assert words.counts.sum() > 0 and all((part.values > 0).all() for part in parts)

    fuzz(tmp_path / name, read, 150)


@pytest.mark.parametrize("mark", ["\t", ",", " "], ids=["tabs", "commas", "spaces"])
def test_questions(tmp_path, mark):
    def table(name, *rows):
        return write_lines(tmp_path / name, [row.replace(" ", mark) for row in rows])

    space = VectorSpace(VECTORS)
    pairs = table("pairs", "# scores", "a b score", "man woman 7.35", '"king" queen 8', "李 man 1e-1")
    fuzz(tmp_path / "pairs", lambda: space.similarity(read_similarity_pairs(pairs, "utf-8")), 100)
    analogies = table("analogies", ": family", "man woman king queen", ": others", "king 李 man woman")
    fuzz(tmp_path / "analogies", lambda: list(map(space.analogies, read_analogies(analogies, "utf-8").values())), 100)


@cache
def tokenizers():
    return train_tokenizers(PAIRS[:100], 330, joint=True)


def model_folder(folder, name):
    spec = ModelSpec(CONFIGS[name], tokenizers(), max_input_length=50)
    write_tensors(folder / "model.safetensors", distinct_weights(spec.build()))
    save_spec(folder, spec)
    without_checksums(folder / "config.json")
    return folder


def translate(folder):
    with nmt.Translator.load(folder, devices="cpu", precision="fp32", allow_code=True) as translator:
        assert len(translator.translate(["The dog. <x/>"], beam=2, max_output_length=3)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_folders_config(tmp_path, name):
    fuzz(model_folder(tmp_path, name) / "config.json", lambda: translate(tmp_path), 25, *JSON_MUTATIONS)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("name", "without"),
    [("t5", "spiece.model"), ("flan", "tokenizer.json"), ("bart", "tokenizer.json"), ("marian", "")],
)
def test_a_pretrained_models_configs(tmp_path, name, without, file):
    folder = copy_of(name, tmp_path, [without])
    fuzz(folder / file, lambda: translate(folder), 10, *JSON_MUTATIONS)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("transformer", {"encoder_layers": 10**6}, "far larger model than the weights"),
        ("transformer", {"feed_forward": 10**7}, "far larger model than the weights"),
        ("lstm", {"decoder_layers": 10**6}, "far larger model than the weights"),
        ("custom", {"_target_": "a\nb.C"}, "must be a class"),
        ("universal-convolution", {"decoder_steps": 10**6}, "config.json is damaged.*decoder_steps must be"),
        ("transformer", {"norm_epsilon": 10**400}, "norm_epsilon is too large"),
        ("transformer", {"scale_output": "false"}, "scale_output must be true or false"),
    ],
)
def test_absurd_options_are_rejected_with_their_cause(tmp_path, name, changes, message):
    edit_json(model_folder(tmp_path, name) / "config.json", model=CONFIGS[name].options() | changes)
    with pytest.raises(nmt.UserError, match=message):
        translate(tmp_path)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"num_layers": 10**6}, "far larger model than the weights"),
        ("config.json", {"d_model": "16"}, "width must be a number, not the text '16'"),
        ("config.json", {"architectures": ["a\nb"]}, r"architecture t5 \(a b\)"),
        ("tokenizer_config.json", {"extra_ids": 10**7}, "tokenizer_config.json is damaged.*extra_ids"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"-1": {"content": "<x/>"}}}, "added token -1"),
    ],
)
def test_absurd_pretrained_options_are_rejected_with_their_cause(tmp_path, file, changes, message):
    edit_json((folder := copy_of("flan", tmp_path, ["tokenizer.json"])) / file, **changes)
    with pytest.raises(nmt.UserError, match=message):
        translate(folder)


def test_true_as_a_tokens_id_counts_as_one(tmp_path):
    edit_json((folder := copy_of("flan", tmp_path)) / "generation_config.json", eos_token_id=True)
    assert repr(load_spec(folder).tokenizers.target.vocabulary.eos) == "1"
