"""Source factors, end to end. Each word has two translations, and only its label says which is right."""

import gzip
import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import nmt
from nmt.decode.ensemble import EnsembleSpec
from nmt.errors import UserError
from nmt.formats.model_folder import load_spec

pytestmark = pytest.mark.slow

WORDS = {"bank": ("Ufer", "neigen"), "light": ("Licht", "zünden"), "train": ("Zug", "üben"), "book": ("Buch", "buchen")}
SMALL = {"width": 32, "feed_forward": 64, "heads": 2, "dropout": 0.0}
LAYERS = {"encoder_layers": 1, "decoder_layers": 1}


def corpus(count, seed):
    """Lists of sources, targets and labels."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        words = [(word, rng.randrange(2)) for word in rng.sample(list(WORDS), rng.randint(2, 3))]
        rows.append([" ".join(side) for side in zip(*((w, WORDS[w][i], "NV"[i]) for w, i in words), strict=True)])
    return [list(column) for column in zip(*rows, strict=True)]


TRAIN, (SOURCES, TARGETS, LABELS) = corpus(600, 0), corpus(100, 1)


def accuracy(outputs):
    pairs = [one for both in zip(outputs, TARGETS, strict=True) for one in zip(*map(str.split, both), strict=False)]
    return sum(a == b for a, b in pairs) / sum(len(target.split()) for target in TARGETS)


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return str(path)


def config(out, model=None, steps=300, labels=TRAIN[2], **data):
    train = nmt.CorpusConfig(pairs=zip(*TRAIN[:2], strict=True), factor_lines=labels)
    result = nmt.TrainConfig(out=str(out), devices="cpu", data=nmt.DataConfig(train=train, **data))
    result.model = model or nmt.TransformerConfig(**SMALL, **LAYERS)
    result.train.max_steps = result.train.valid_every = steps
    result.data.batch_tokens = 256
    return result


def load(folder, **options):
    return nmt.Translator.load(folder, **{"devices": "cpu", "precision": "fp32", "allow_code": True} | options)


class Wrapped(nmt.Transformer):
    def encode(self, source, mask):
        return nmt.Memory(source, mask, super().encode(source, mask).states)


class Unlabeled(nmt.Transformer):
    def encode(self, source, mask):
        return super().encode(source % 8, mask)


class LooksUp(nmt.Transformer):
    def encode(self, source, mask):
        self.target_embedding(source)
        return super().encode(source, mask)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    nmt.fit(config(out := tmp_path_factory.mktemp("factored") / "run"))
    return out


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    nmt.fit(config(out := tmp_path_factory.mktemp("plain") / "run", steps=40, labels=None))
    return out


def test_a_factor_that_alone_decides_the_output_is_learnt(tmp_path):
    src, tgt, pos = (write(tmp_path / name, lines) for name, lines in zip(("src", "tgt", "pos"), TRAIN, strict=True))
    case = write(tmp_path / "case", [" ".join("x" * len(line.split())) for line in TRAIN[0]])
    test = [
        write(tmp_path / "test.pos", LABELS),
        write(tmp_path / "test.case", [" ".join("x" * len(line.split())) for line in SOURCES]),
    ]
    options = [
        f"data.train.src={src}",
        f"data.train.tgt={tgt}",
        "data.batch_tokens=256",
        "train.max_steps=300",
        "train.valid_every=300",
    ]
    options += [f"model.{key}={value}" for key, value in (SMALL | LAYERS).items()]
    source, scores = write(tmp_path / "test", SOURCES), {}
    for name, training, decoding in [
        ("factored", [f"data.train.factors=[{pos},{case}]"], [f"factors=[{','.join(test)}]"]),
        ("control", [], []),
    ]:
        run("train", f"out={tmp_path / name}", "devices=cpu", *options, *training)
        scores[name] = accuracy(run("translate", f"model={tmp_path / name}", f"input={source}", *decoding).splitlines())
    print(scores)
    assert scores["factored"] > 0.97
    assert 0.35 < scores["control"] < 0.65


def run(command, *arguments):
    program = Path(sys.executable).with_name(f"nmt-{command}")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("architecture", "data"),
    [
        (nmt.LSTMConfig(width=64, embedding_width=32, dropout=0.0, **LAYERS), {"tokenizer": "none"}),
        (nmt.UniversalConfig(**SMALL, encoder_steps=1, decoder_steps=1), {"joint_vocab": False}),
        (nmt.CustomConfig(Wrapped, copy=True, **SMALL, **LAYERS), {"vocab_size": 290}),  # which splits the words
    ],
    ids=["lstm", "universal", "subclass"],
)
def test_every_architecture_learns_the_factor(tmp_path, architecture, data):
    nmt.fit(config(tmp_path, architecture, 500, **data))
    with load(tmp_path) as translator:
        assert accuracy(translator.translate(SOURCES, factors=[LABELS])) > 0.9


@pytest.mark.usefixtures("always_drafts")
def test_every_way_of_decoding_sees_the_labels(model):
    flipped = [labels.translate(str.maketrans("NV", "VN")) for labels in LABELS]
    with load(model) as translator:
        outputs = translator.translate(SOURCES, factors=[LABELS])
        assert accuracy(outputs) > 0.97
        assert translator.translate(SOURCES, factors=iter(LABELS), raw=True) == outputs
        assert accuracy(translator.translate(SOURCES, factors=LABELS, sample=True, top_k=1)) > 0.97
        assert translator.translate(SOURCES, factors=LABELS, draft="source") == translator.translate(
            SOURCES, factors=LABELS, beam=1, task="correct"
        )
        assert translator.translate(["bank book"], factors=["N V"], keep_bias=0.1) == ["Ufer buchen"]
        assert translator.translate(["bank book"], factors=["N V"], target_prefixes=["Ufer"]) == ["Ufer buchen"]
        assert translator.translate(["bank book"], factors=["N V"], glossary={"bank": "Ufer"}) == ["Ufer buchen"]
        (best,) = translator.submit(SOURCES[0], factors=LABELS[0]).result()
        assert best.text == outputs[0]
        for target in (best.tokens, best.text):
            assert next(translator.score(SOURCES[:1], [target], factors=LABELS[:1])).score == pytest.approx(
                best.score, abs=1e-3
            )
        right, wrong = ([one.score for one in translator.score(SOURCES, TARGETS, factors=x)] for x in (LABELS, flipped))
        assert all(a > b for a, b in zip(right, wrong, strict=True))
        one, other = (translator.attention(SOURCES[0], TARGETS[0], factors=x[0]) for x in (LABELS, flipped))
        assert not torch.equal(one.cross, other.cross)
    for folders, options in [(model, {"precision": "int8"}), ([model, model], {})]:
        with load(folders, **options) as translator:
            assert accuracy(translator.translate(SOURCES, factors=[LABELS])) > 0.95


def test_validation_sees_the_labels(model):
    events = [json.loads(line) for line in (model / "metrics.jsonl").read_text().splitlines()]
    assert min(event["valid_loss"] for event in events if "valid_loss" in event) < 0.35  # guessing costs 0.5


def test_a_long_line_keeps_its_words_and_their_labels(model):
    with load(model) as translator:
        line, labels = " ".join(["bank book light train"] * 8), "N V V N V N N V " * 4
        (output,) = translator.translate([line], factors=[labels], max_input_length=2)
    assert output == " ".join(["Ufer buchen zünden Zug neigen Buch Licht üben"] * 4)


def test_what_needs_no_translation_is_copied_and_shifts_no_label(model):
    lines = ["---", "  - bank book", "bank book\n\nbank book", "\ufeffbank book"]
    outputs = load(model).translate(lines, factors=["N", "N N V", "V N N V", "V V"])
    assert outputs == ["---", "  - Ufer buchen", "neigen Buch\n\nUfer buchen", "neigen buchen"]


def test_untidy_files_give_the_same_translations(model, tmp_path):
    (tmp_path / "in").write_bytes("\ufeffbank book\r\n\r\n light train \r\n".encode())
    (tmp_path / "pos.gz").write_bytes(gzip.compress("\ufeffV\tN\r\n \r\nN\xa0 V\r\n\r\n".encode()))
    table = write(tmp_path / "in.tsv", ["source\ttarget", "bank book\tx", "", "light train\ty"])
    factors = f"factors={tmp_path / 'pos.gz'}"
    assert run("translate", f"model={model}", f"input={tmp_path / 'in'}", factors) == "neigen Buch\n\n Licht üben \n"
    assert run("translate", f"model={model}", f"input={table}", factors) == "neigen Buch\nLicht üben\n"


def test_mistakes_in_decoding_are_named(model, plain):
    with load(model) as translator:
        for options, message in [
            ({}, "needs 1 source factor.*got 0"),
            ({"factors": [["N V"], ["N V"]]}, "got 2"),
            ({"factors": [["N"]]}, r"factors\[0], line 1 has 1 label.* 2 word"),
            ({"factors": [["N V", "N"]]}, "line 2 has labels, but the source has ended"),
            ({"factors": [[]]}, "ends before the source"),
            ({"factors": "N V"}, "takes a list"),
            ({"factors": ["N V"], "rounds": 2}, "rounds would give"),
            ({"factors": ["N V"], "protect": "x"}, "protect would give"),
        ]:
            with pytest.raises(UserError, match=message):
                translator.translate(["bank book"], **options)
    with load(plain) as translator, pytest.raises(UserError, match="without source factors"):
        translator.translate(["bank book"], factors=["N V"])
    with pytest.raises(UserError, match="with source factors, an ensemble"):
        EnsembleSpec([load_spec(model), load_spec(plain)]).check_factors()


def test_only_a_factored_folder_has_the_new_format(model, plain):
    versions = [json.loads((folder / "config.json").read_text())["format_version"] for folder in (plain, model)]
    assert versions == [5, 6]
    assert json.loads((model / "source.factors.json").read_text()) == [["N", "V"]]


def test_a_run_resumes_on_two_ranks_but_not_with_other_labels(model, tmp_path):
    shutil.copytree(model, out := tmp_path / "run")
    with pytest.raises(UserError, match="has other data"):
        nmt.fit(config(out, steps=310, labels=[labels.lower() for labels in TRAIN[2]]))
    nmt.fit(replace(config(out, steps=310), devices=["cpu", "cpu"]))
    with load(out / "checkpoints" / "step-310.safetensors") as translator:
        assert accuracy(translator.translate(SOURCES, factors=LABELS)) > 0.95


@pytest.mark.parametrize("parent", ["plain", "model"])
def test_new_factors_and_labels_start_as_the_parent(request, tmp_path, parent):
    folder = request.getfixturevalue(parent)
    child = replace(
        config(tmp_path, steps=1, labels=[[x.replace("V", "A") for x in TRAIN[2]], TRAIN[2]]), init=str(folder)
    )
    child.optim.lr = 1e-12
    nmt.fit(child)
    with load(folder) as before, load(tmp_path) as after:
        expected = before.score(SOURCES, TARGETS, factors=LABELS if parent == "model" else None)
        actual = after.score(SOURCES, TARGETS, factors=[LABELS, LABELS])
        assert [one.score for one in actual] == pytest.approx([one.score for one in expected], abs=1e-3)


def test_what_cannot_carry_labels_is_refused(model, tmp_path):
    noisy = config(tmp_path / "a")
    noisy.data.train.transforms = ["noise"]
    for bad, message in [
        (noisy, "uses noise"),
        (config(tmp_path / "b", copy_augmentation=0.1), "without placeholders"),
        (config(tmp_path / "c", valid=[("bank", "Ufer")]), "data.valid has 0"),
        (replace(config(tmp_path / "d", labels=None), init=str(model)), "has 1 source factor"),
        (config(tmp_path / "e", nmt.CustomConfig(Unlabeled, **SMALL)), "drops the source factors"),
        (config(tmp_path / "f", nmt.CustomConfig(LooksUp, **SMALL)), "looks up its source"),
    ]:
        with pytest.raises(UserError, match=message):
            nmt.fit(bad)
