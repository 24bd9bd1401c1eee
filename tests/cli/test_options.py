"""Options that come from Python, where nothing has given them their types."""

from dataclasses import fields
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import nmt
from nmt.decode.config import SearchConfig
from nmt.metrics.config import ScoreConfig
from nmt.models.build import build_model
from nmt.models.config import config_from_json, load_preset, preset_names
from nmt.options import check_options, walk_options

CONFIGS = {
    "train": lambda: nmt.TrainConfig(data=nmt.DataConfig(mix={"a": nmt.CorpusConfig()})),
    "lstm and sgd": lambda: nmt.TrainConfig(model="lstm", optim="sgd"),
    "universal and yellowfin": lambda: nmt.TrainConfig(model="universal_tiny", optim="yellowfin"),
    "embed": nmt.EmbedConfig,
    "score": ScoreConfig,
}


def wrong_values(spec):
    """By the annotation as it is written."""
    written = str(spec.type)
    values = [object(), b"a", {"a": 1}, np.ones(2)]
    values += [None] * ("None" not in written and spec.default is not None)
    values += [["a"]] * ("list" not in written and "Any" not in written)
    values += ["1"] * ("str" not in written and "Any" not in written)
    return values + [1.5] * ("float" not in written) + [True] * ("bool" not in written)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_option_rejects_other_types_by_name(name):
    for key, spec, _ in walk_options(CONFIGS[name]()):
        for value in wrong_values(spec) if key not in ("devices", "train.valid_metric") else ():  # fit checks these
            *path, last = key.split(".")
            config = CONFIGS[name]()
            owner = reduce(lambda one, part: one[part] if isinstance(one, dict) else getattr(one, part), path, config)
            setattr(owner, last, value)
            with pytest.raises(nmt.UserError, match=key):
                check_options(config)


@pytest.mark.parametrize("spec", fields(SearchConfig), ids=lambda spec: spec.name)
def test_every_search_option_rejects_other_types(translator, spec):
    for value in wrong_values(spec):
        with pytest.raises(nmt.UserError, match=spec.name):
            translator.translate(["a"], **{spec.name: value})
        assert isinstance(translator.submit("a", **{spec.name: value}).exception(), nmt.UserError)


@pytest.mark.parametrize("options", [{"beam": 10**9}, {"sample": True, "nbest": 10**9}])
def test_a_search_too_wide_for_any_memory_is_rejected(translator, options):
    with pytest.raises(nmt.UserError, match="below 10001"):
        translator.translate(["a"], **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nmt.Translator.load("a", allow_code="false"), "allow_code must be True or False"),
        (lambda: nmt.Translator.load("a", precision=None), "precision must be a string"),
        (lambda: nmt.TransformerConfig(width="64"), "model.width must be of type int"),
        (lambda: nmt.LSTMConfig(width=None), "model.width must be of type int"),
        (lambda: nmt.fit(nmt.TrainConfig(out="a", data={})), "data must be an nmt.DataConfig"),
        (lambda: nmt.fit(nmt.TrainConfig(out="a", data=nmt.DataConfig(mix={"b": "c"}))), "data.mix.b must be an"),
        (lambda: nmt.fit_vectors({"input": "a"}), "give a config"),
        (lambda: nmt.TrainConfig.from_recipe(None), "unknown recipe"),
    ],
)
def test_other_calls_reject_other_types(call, message):
    with pytest.raises(nmt.UserError, match=message):
        call()


def test_lines_must_be_a_list(translator):
    for call in (lambda: translator.translate(None), lambda: translator.score(["a"], 3)):
        with pytest.raises(nmt.UserError, match="must be a list of lines"):
            call()


def test_paths_tuples_and_numpy_numbers_are_taken(translator):
    corpus = nmt.CorpusConfig(path=Path("a"), columns=(2, 1), weight=np.float32(2), transforms=("noise",))
    check_options(nmt.TrainConfig(seed=np.int64(2), data=nmt.DataConfig(train=corpus, joint_vocab=np.False_)))
    check_options(nmt.EmbedConfig(input=(Path("a"), "b"), lr=1))
    options = {"beam": np.int32(2), "length_penalty": np.float32(0.5), "raw": np.True_}
    assert translator.translate(["a"], **options) == translator.translate(["a"], beam=2, length_penalty=0.5, raw=True)


def test_what_was_stored_before_types_were_checked_still_opens():
    stored = {"copy": 1, "bias": "true", "gated": None, "dropout": False, "decoder_layers": True}
    expected = nmt.TransformerConfig(copy=True, bias=True, dropout=0.0, decoder_layers=1)
    assert config_from_json(nmt.TransformerConfig, stored) == expected


@pytest.mark.parametrize("name", [name for name in preset_names() if not name.endswith(("big", "base"))])
def test_a_model_is_rejected_only_if_its_weights_cannot_fit(name, monkeypatch):
    config, vocabulary = load_preset(name), nmt.Vocabulary(8, pad=0, bos=2, eos=3)
    size = sum(weight.nbytes for weight in build_model(config, vocabulary, vocabulary, True).parameters())
    monkeypatch.setattr("nmt.parallel.memory.available_memory", lambda: size)
    config.check_before_training()
    monkeypatch.setattr("nmt.parallel.memory.available_memory", lambda: size // 10)
    with pytest.raises(nmt.UserError, match=r"lower its model\.\* sizes"):
        config.check_before_training()
