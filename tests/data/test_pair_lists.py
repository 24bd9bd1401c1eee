"""Lists of pairs as corpora, from Python."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from helpers import PAIRS, events, interrupted_fit, model_weights, small_run, write_lines
from torch.testing import assert_close

import nmt
from nmt.data.prepare import prepare
from nmt.train import fit

TRAIN, VALID, EXTRA = PAIRS[:60], PAIRS[60:63], [("${oc.env:HOME} ???", "- [a]: b"), *PAIRS[70:75]]


@pytest.fixture
def config(tmp_path):
    config = small_run(tmp_path, tmp_path / "out", max_steps=4, valid_metric="loss", log_every=1)
    config.data = nmt.DataConfig(train=TRAIN, valid=VALID, mix={"extra": EXTRA}, vocab_size=400)
    return config


@pytest.mark.parametrize(
    "make",
    [
        iter,
        np.array,
        lambda pairs: dict(pairs).items(),
        lambda pairs: nmt.CorpusConfig(pairs=(list(pair) for pair in pairs)),
        lambda pairs: [("", " "), *((f"\ufeff {a}\r\n", b.replace(" ", "\n", 1)) for a, b in pairs)],
    ],
    ids=["iterator", "array", "items", "generator", "untidy"],
)
def test_pairs_give_the_same_data_as_a_file_each_time(make, tmp_path):
    file = nmt.CorpusConfig(path=write_lines(tmp_path / "train.tsv", map("\t".join, TRAIN)))
    data = nmt.DataConfig(train=file, vocab_size=400)
    expected = prepare(data, tmp_path / "file")
    data.train = make(TRAIN)
    for name in ("first", "second"):
        found = prepare(data, tmp_path / name)
        assert (found.fingerprints, found.valid) == (expected.fingerprints, expected.valid)
        assert found.target.tokens.tolist() == expected.target.tokens.tolist()


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        (["ab", "cd"], r"pairs\[0\] must be two strings, \(source, target\), not 'ab'"),
        ([("a", "b"), ("a", "b", "c")], r"pairs\[1\] must be two strings"),
        ([("a", None)], r"not \('a', None\)"),
        ([None], "not None"),
        ([{"en": "a", "de": "b"}], "must be two strings"),
        ([("a", "\ud800")], "lone surrogate"),
        ([("a", "b" * 2_000_000)], "over 1 MB"),
        ([], "no pair with text"),
        ({("a", "b")}, "must be an nmt"),
        (nmt.CorpusConfig(pairs="train.tsv"), "pairs must be a list"),
        (nmt.CorpusConfig(pairs=TRAIN, path="train.tsv"), "has both pairs and"),
        ("train.tsv", r"must be an nmt\.CorpusConfig"),
    ],
)
@pytest.mark.parametrize("key", ["valid", "mix.extra"])
def test_bad_pairs_are_rejected_by_their_place(config, key, corpus, message):
    if key == "valid":
        config.data.valid = corpus
    else:
        config.data.mix["extra"] = corpus
    with pytest.raises(nmt.UserError, match=rf"^data\.{key}.*{message}"):
        nmt.fit(config)


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_pairs(config, tmp_path):
    whole = model_weights(nmt.fit(replace(config, out=str(tmp_path / "whole"))))
    interrupted_fit(config, after_updates=2)
    for name, other in ("train", [*TRAIN[1:], TRAIN[0]]), ("valid", PAIRS[63:66]):
        with pytest.raises(nmt.UserError, match=rf"has other data: data\.{name}"):
            nmt.fit(replace(config, data=replace(config.data, **{name: other})))
    assert_close(model_weights(nmt.fit(config)), whole, rtol=0, atol=0)


@pytest.mark.slow
def test_the_text_reaches_neither_the_ranks_nor_the_config_file(config, tmp_path, monkeypatch, run):
    sent, run_ranks = [], fit.run_ranks
    monkeypatch.setattr(fit, "run_ranks", lambda work, devices: (sent.append(work), run_ranks(work, devices)))
    config.devices, config.data.valid_sets = ["cpu", "cpu"], {"more": PAIRS[80:82]}
    out = nmt.fit(config)
    assert "more/bleu" in events(out, "valid")[0] and config.data.train.pairs == TRAIN
    for content in (pickle.dumps(sent), (out / "run.yaml").read_bytes(), repr(config).encode()):
        assert not any(pairs[0][0].encode() in content for pairs in (TRAIN, VALID, EXTRA))
    error = run("train", "--config-dir", str(out), "--config-name", "run", "out=again", fails=True)
    assert ".path: Missing mandatory value" in error and "pairs" not in run("train", "--cfg", "job")


def test_pairs_are_not_an_option_of_the_command(run):
    assert "unknown option 'data.train.pairs'" in run("train", "+data.train.pairs=[[a,b]]", "out=a", fails=True)
