import os
import threading
from dataclasses import replace

import numpy as np
import pytest
from helpers import PAIRS, snapshot, write_lines

from nmt import CorpusConfig, DataConfig, UserError
from nmt.data import corpus
from nmt.data import prepare as module
from nmt.data.prepare import prepare
from nmt.data.store import Sentences
from nmt.data.tokenizers.vocabulary import Vocabulary


def config_for(tmp_path, pairs, **options):
    path = write_lines(tmp_path / "train.tsv", ["\t".join(pair) for pair in pairs])
    return DataConfig(train=CorpusConfig(path=path), **{"vocab_size": 400} | options)


def stored_pairs(data):
    def texts(sentences, tokenizer):
        return tokenizer.decode([ids[:-1].tolist() for ids in np.split(sentences.tokens, sentences.offsets[1:-1])])

    return list(
        zip(texts(data.source, data.tokenizers.source), texts(data.target, data.tokenizers.target), strict=True)
    )


@pytest.mark.parametrize("joint", [True, False])
def test_every_pair_is_stored_or_held_out(tmp_path, caplog, monkeypatch, joint):
    monkeypatch.setattr(corpus, "_BLOCK_CHARACTERS", 1000)
    data = prepare(config_for(tmp_path, PAIRS[:200], joint_vocab=joint), tmp_path / "out")
    assert len(data.valid) == 10 and "10 training pairs are held out" in caplog.text
    assert stored_pairs(data) == [pair for pair in PAIRS[:200] if pair not in data.valid]
    assert data.tokenizers.joint == joint
    assert isinstance(data.source.tokens, np.memmap)


def test_a_large_corpus_is_sampled_for_the_tokenizer(tmp_path, caplog, monkeypatch):
    pairs = [(f"a {number:03}", f"b {number:03}") for number in range(500)]
    monkeypatch.setattr("nmt.data.build_vocabulary._SAMPLE_CHARACTERS", 1000)
    config = config_for(tmp_path, pairs)
    assert stored_pairs(prepare(replace(config, valid=config.train), tmp_path / "out")) == pairs
    assert "SentencePiece on 100 pairs" in caplog.text


def test_empty_and_long_pairs_are_skipped_and_counted(tmp_path, caplog):
    config = config_for(tmp_path, [("a", " "), ("", "b"), ("a " * 300, "b"), *PAIRS[:50]])
    assert stored_pairs(prepare(replace(config, valid=config.train), tmp_path / "out")) == PAIRS[:50]
    assert "Skipped 2 training pairs with an empty side" in caplog.text
    assert "Skipped 1 training pairs longer than data.max_length=256" in caplog.text


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "no pair with text"),
        ([("a", "")], "no pair with text"),
        ([("a " * 300 + end, "b") for end in "xyz"], "data.max_length"),
    ],
)
def test_no_usable_pair_is_an_error(tmp_path, pairs, message):
    with pytest.raises(UserError, match=message):
        prepare(config_for(tmp_path, pairs), tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()


def test_unchanged_inputs_are_not_read_again(tmp_path, monkeypatch):
    config = config_for(tmp_path, PAIRS[:100])
    first = stored_pairs(prepare(config, tmp_path / "out"))
    monkeypatch.delattr(module, "read_pairs")
    assert stored_pairs(prepare(config, tmp_path / "out")) == first


def test_the_same_text_through_a_pipe_is_not_tokenized_again(tmp_path, monkeypatch):
    config = config_for(tmp_path, PAIRS[:100])
    first = prepare(config, tmp_path / "out")
    os.mkfifo(tmp_path / "fifo")
    text = (tmp_path / "train.tsv").read_bytes().replace(b"\n", b"\r\n")
    threading.Thread(target=(tmp_path / "fifo").write_bytes, args=[text], daemon=True).start()
    monkeypatch.delattr(module, "_build")
    config.train.path = str(tmp_path / "fifo")
    assert prepare(config, tmp_path / "out", expected=first.fingerprints).fingerprints == first.fingerprints


def test_changed_text_or_options_are_prepared_again(tmp_path):
    prepare(config_for(tmp_path, PAIRS[:100]), tmp_path / "out")
    config = config_for(tmp_path, PAIRS[100:200])
    assert set(stored_pairs(prepare(config, tmp_path / "out"))) < set(PAIRS[100:200])
    assert prepare(replace(config, vocab_size=350), tmp_path / "out").source.vocabulary.size == 350
    assert prepare(replace(config, vocab_size=350, max_length=40), tmp_path / "out").longest_source <= 40
    config.train.columns = [2, 1]
    assert stored_pairs(prepare(config, tmp_path / "out"))[0][::-1] in PAIRS


def test_unexpected_text_is_rejected_before_anything_is_written(tmp_path):
    texts = prepare(config_for(tmp_path, PAIRS[:100]), tmp_path / "out").fingerprints
    before = snapshot(tmp_path / "out")
    with pytest.raises(UserError, match=r"data\.train was 100 pairs.*is now 99 pairs"):
        prepare(config_for(tmp_path, PAIRS[:99]), tmp_path / "out", expected=texts)
    assert snapshot(tmp_path / "out") == before


def test_a_damaged_store_is_noticed(tmp_path):
    config = config_for(tmp_path, PAIRS[:100])
    prepare(config, tmp_path / "out")
    os.truncate(tmp_path / "out/target.tokens", 100)
    with pytest.raises(UserError, match="is damaged"):
        prepare(config, tmp_path / "out")


def test_ids_beyond_sixteen_bits_are_kept():
    sentences = Sentences.from_ids([[70_000], [5, 6]], Vocabulary(70_001, pad=0, bos=2, eos=3))
    assert sentences.padded(np.array([1, 0]))[0].tolist() == [[5, 6, 3], [70_000, 3, 0]]
