"""Fine-tuning Marian, T5 and BART."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import PAIRS, UNSEEN, events, interrupted_fit, model_weights, small_run, write_lines
from pretrained import POSITIONS, checkpoint, copy_of, pytestmark  # noqa: F401

import nmt
from nmt.formats.model_folder import load_spec
from tools.bench.quality.pretrained import load_theirs

LINES = [source for source, _ in UNSEEN[:4]]
VALID = PAIRS[100:104]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for name, pairs in {"train": [*PAIRS[:100], ("x" * POSITIONS, "x")], "valid": VALID}.items():
        write_lines(folder / f"{name}.en", [source for source, _ in pairs])
        write_lines(folder / f"{name}.de", [target for _, target in pairs])
    return folder


def tuning(corpus, init, out, **loop):
    config = replace(small_run(corpus, out, **loop), init=str(init), model="transformer_small")
    config.data.batch_tokens = 400
    return config


def search(folder, lines, **options):
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
        return [best for best, *_ in translator.search(lines, max_output_length=20, **options)]


@pytest.mark.parametrize("name", ["t5", "flan", "bart", "marian", "marian-unshared", "marian-separate"])
def test_an_import_is_saved_as_our_own_folder_and_has_transformers_loss(name, corpus, tmp_path):
    config = tuning(corpus, checkpoint(name), tmp_path, max_steps=1)
    config.optim.lr = 1e-30  # so that the weights stay
    folder = nmt.fit(config)
    assert json.loads((folder / "config.json").read_bytes())["format_version"] == 5
    assert load_spec(folder).tokenizers.digest() == load_spec(checkpoint(name)).tokenizers.digest()
    assert search(folder, LINES) == search(checkpoint(name), LINES)

    (theirs, tokenizer), (sources, targets) = load_theirs(checkpoint(name)), map(list, zip(*VALID, strict=True))
    labels = tokenizer(text_target=targets, padding=True, return_tensors="pt")
    labels = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
    expected = theirs(**tokenizer(sources, padding=True, return_tensors="pt"), labels=labels).loss.item()
    assert events(folder, "valid")[0]["valid_loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["flan", "bart", "marian"])
def test_every_weight_learns_and_a_run_resumes_without_its_init(name, corpus, tmp_path):
    init = copy_of(name, tmp_path)
    whole = model_weights(nmt.fit(tuning(corpus, init, tmp_path / "whole", max_steps=4)))
    interrupted_fit(config := tuning(corpus, init, tmp_path / "broken", max_steps=4), after_updates=2)
    halfway = model_weights(tmp_path / "broken")
    shutil.rmtree(init)
    torch.testing.assert_close(model_weights(nmt.fit(config)), whole, rtol=0, atol=0)
    assert not [key for key in whole if whole[key].equal(halfway[key])]


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_the_recipe_makes_a_corrector_that_speculative_decoding_does_not_change(name, corpus, run, tmp_path):
    keys = [f"data.train.clean={corpus / 'train.en'}", "train.max_steps=2", "devices=cpu", "precision=fp32"]
    run("train", "recipe=gec", f"init={checkpoint(name)}", "out=tuned", *keys)
    spec = load_spec(folder := tmp_path / "tuned")
    assert spec.corrects and spec.config.shape_options() == load_spec(checkpoint(name)).config.shape_options()
    assert "gleu" in events(folder, "valid")[0]
    for options in ({}, {"keep_bias": 100, "source_prefix": "fix: "}):
        drafted, greedy = (search(folder, LINES, **options, **keys) for keys in ({"draft": "source"}, {"beam": 1}))
        assert [one.tokens for one in drafted] == [one.tokens for one in greedy]
        assert [one.score for one in drafted] == pytest.approx([one.score for one in greedy], abs=1e-4)


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_a_corrector_that_keeps_every_token_makes_no_edit(name):
    lines = ["The  ﬁve {dogs} 😀 ran .", " 李 ", "a </s> b", "naïve\tdog"]
    with nmt.Translator.load(checkpoint(name), devices="cpu", precision="fp32") as corrector:
        assert corrector.translate(lines, draft="source", keep_bias=1000, source_prefix="fix: ") == lines


def test_another_architecture_is_rejected(corpus, tmp_path):
    with pytest.raises(nmt.UserError, match="leave out model"):
        nmt.fit(replace(tuning(corpus, checkpoint("t5"), tmp_path, max_steps=1), model="transformer_base"))
