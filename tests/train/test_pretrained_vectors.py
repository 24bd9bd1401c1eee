import os
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import MODELS, interrupted_fit, model_weights, small_run, small_run_keys, write_lines
from sentencepiece import SentencePieceProcessor
from torch.testing import assert_close

import nmt
from nmt.io.word_vectors import read_vectors


@pytest.fixture(scope="module")
def pieces(trained):
    return SentencePieceProcessor(str(trained / "tokenizer.model"))


@pytest.fixture(scope="module")
def vectors(corpus, trained, tmp_path_factory):
    """Vectors for the English pieces."""
    output = tmp_path_factory.mktemp("vectors") / "pieces.bin"
    keys = {"input": str(corpus / "train.en"), "tokenizer": str(trained), "dim": 16, "epochs": 1, "devices": "cpu"}
    return str(nmt.fit_vectors(nmt.EmbedConfig(output=str(output), **keys)))


@pytest.fixture
def config(short_corpus, trained, tmp_path):
    config = small_run(short_corpus, tmp_path / "out", max_steps=4, valid_metric="loss")
    config.data.tokenizer, config.optim = str(trained / "tokenizer.model"), nmt.AdamConfig(weight_decay=0.1)
    return config


def table(folder, side="target"):
    return model_weights(folder)[f"{side}_embedding.weight"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "lstm", "universal", "example"])
def test_frozen_rows_stay_as_in_the_file_and_the_others_learn(config, vectors, pieces, tmp_path, model):
    config.model = replace(MODELS[model], embedding_width=16) if model == "lstm" else MODELS[model]
    config.vectors = nmt.VectorsConfig(src=vectors, freeze=True, rescale=False)
    words, in_file = read_vectors(vectors)
    rows, after = pieces.piece_to_id(words), table(nmt.fit(config))
    assert np.array_equal(after[rows], in_file)
    before = table(nmt.fit(replace(config, out=str(tmp_path / "idle"), optim=nmt.AdamConfig(lr=1e-12))))
    assert ((after - before).abs().amax(1) > 1e-6).sum() == len(after) - len(rows)


def test_vectors_are_centered_and_scaled_and_then_learn_and_their_coverage_is_logged(
    config, short_corpus, vectors, pieces, caplog
):
    config.vectors.tgt, config.optim.lr = vectors, 1e-5
    words, in_file = read_vectors(vectors)
    rows_after, centred = table(nmt.fit(config))[pieces.piece_to_id(words)], torch.tensor(in_file - in_file.mean(0))
    assert_close(rows_after / rows_after.std(), centred / centred.std(), atol=1e-3, rtol=0)
    assert not torch.allclose(rows_after / rows_after.std(), centred / centred.std(), atol=1e-5, rtol=0)
    assert rows_after.std().item() == pytest.approx(16**-0.5, rel=0.05)
    tokens = np.concatenate(pieces.encode((short_corpus / "train.de").read_text().splitlines(), out_type=str))
    assert f"{len(words)} of the {len(pieces)} pieces" in caplog.text
    assert f"{np.isin(tokens, words).mean():.1%} of the target tokens" in caplog.text


def test_a_word_fills_the_piece_that_starts_one_and_each_side_takes_its_own_file(config, pieces, tmp_path):
    names = [pieces.id_to_piece(token) for token in range(len(pieces))]
    inner = next(name for name in names if re.fullmatch("[a-z]{2,}", name) and f"▁{name}" not in names)
    files = {
        "en": {"the": 1, inner: 2, ".": 3, "▁stray": 4} | dict.fromkeys(map("x{}".format, range(60)), 4),
        "de": {"the": 5, "hat": 6},
    }
    en, de = (write_lines(tmp_path / n, [f"{word}{f' {x}' * 16}" for word, x in f.items()]) for n, f in files.items())
    config.vectors = nmt.VectorsConfig(src=en, tgt=de, freeze=True, rescale=False)

    def filled(weights):
        return {names[row]: int(weights[row, 0]) for row in range(len(names)) if weights[row].std() == 0}

    assert filled(table(nmt.fit(config))) == {"▁the": 1, "▁The": 1, ".": 3, "▁hat": 6}
    apart = nmt.fit(replace(config, out=str(tmp_path / "apart"), model=replace(config.model, shared_embeddings=False)))
    assert filled(table(apart, "source")) == {"▁the": 1, "▁The": 1, ".": 3}
    assert filled(table(apart)) == {"▁the": 5, "▁The": 5, "▁hat": 6}


def test_rows_stay_frozen_after_a_resume_without_the_file(config, vectors, tmp_path):
    (copy := tmp_path / "pieces.bin").symlink_to(vectors)
    config.vectors = nmt.VectorsConfig(src=str(copy), freeze=True)
    unbroken = nmt.fit(replace(config, out=str(tmp_path / "unbroken")))
    interrupted_fit(config, after_updates=2)
    copy.unlink()
    with pytest.raises(nmt.UserError, match=r"vectors\.freeze was True"):
        nmt.fit(replace(config, vectors=replace(config.vectors, freeze=False)))
    assert_close(model_weights(nmt.fit(config)), model_weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "message"), [("narrow", "dimension 2"), ("missing", "cannot read")])
def test_a_wrong_file_is_rejected_before_the_data_is_prepared(config, tmp_path, name, message, caplog):
    write_lines(tmp_path / "narrow", ["the 1 2"])
    config.vectors.src = str(tmp_path / name)
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(config)
    assert "Reading the training data" not in caplog.text


def test_vectors_may_come_through_a_pipe(config, pieces, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["the" + " 3" * 16], daemon=True).start()
    config.vectors = nmt.VectorsConfig(src=str(pipe), freeze=True, rescale=False)
    assert table(nmt.fit(config))[pieces.piece_to_id("▁the")].tolist() == [3] * 16


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["vectors.src=narrow"], "dimension 2, and the model's embeddings have 16"),
        (["vectors.tgt=foreign"], "no vector for any of the model's pieces"),
        (["vectors.src=missing"], "cannot read missing"),
        (["vectors.freeze=true"], "need a file"),
        (["vectors.src=narrow", "init=model"], "init brings its own embeddings"),
    ],
)
def test_vectors_that_cannot_be_used_are_explained(run, corpus, tmp_path, keys, message, caplog):
    write_lines(tmp_path / "narrow", ["the 1 2"])
    write_lines(tmp_path / "foreign", ["собака" + " 1" * 16])
    caplog.set_level("ERROR", "nmt")
    assert message in run("train", *small_run_keys(corpus, "out"), *keys, fails=True)
