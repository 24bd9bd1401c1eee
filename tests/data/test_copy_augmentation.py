"""Placeholders and long numbers in training pairs, which teach a model to copy them."""

import io
import json
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from data_loading import epochs
from helpers import PAIRS, UNSEEN, interrupted_fit, model_weights, small_run, without_checksums, write_lines
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceTrainer

import nmt
from nmt.data.copy_augmentation import WordAligner, augment
from nmt.data.prepare import prepare
from nmt.data.tokenizers.tokenizer import Tokenizers

COPIED = re.compile(r"X\d|\d{4,}")


@pytest.fixture
def config(corpus, tmp_path):
    config = small_run(corpus, tmp_path / "run", max_steps=4, valid_metric="loss", valid_samples=0)
    config.data.copy_augmentation, config.data.batch_tokens = 0.05, 2000
    return config


def linked(align, source, target):
    return {source[slice(*one)]: target[slice(*other)] for one, other in align(source, target)}


def test_content_words_and_names_are_aligned_and_repeated_words_are_not():
    align, result = WordAligner(PAIRS), Counter()
    for pair in UNSEEN:
        result.update(linked(align, *pair).items())
    assert result["baker", "Bäcker"] and not [word for word, _ in result if word.lower() == "the"]
    assert linked(align, "Zorro and the baker", "der Bäcker und Zorro").items() >= {("Zorro", "Zorro")}
    assert "baker" not in linked(align, "the baker and the baker", "der Bäcker und der Bäcker")


def test_half_a_phrase_is_not_aligned_with_a_compound():
    pairs = [("a b c d e wet suit cold", "Neoprenanzug kalt")] * 3 + [("a b c d e cold", "kalt")] * 30
    pairs += [("a b c d e", "x")] * 300
    assert linked(WordAligner(pairs), "wet suit cold", "Neoprenanzug kalt") == {"cold": "kalt"}


def test_a_correctors_words_are_aligned_with_themselves_though_others_always_come_with_them():
    texts = [f"{one} saw Los Angeles" for one in ("a b c d e f", "a b c d e f g", "a b c d e f h")]
    result = linked(WordAligner(zip(texts, texts, strict=True)), texts[0], texts[0])
    assert result["Los"] == "Los" and [*result] == [*result.values()]


def test_words_are_found_in_a_script_without_spaces():
    nouns, verbs = {"coffee": "咖啡", "tea": "茶", "chocolate": "巧克力"}, {"like": "喜欢", "buy": "买", "sell": "卖"}
    pairs = [(f"I do {v} {n}", f"我{verbs[v]}{nouns[n]}") for v in verbs for n in nouns] * 3
    pairs += [("I do", "我做")] * 200
    pairs += [("It is so", "是的")] * 300
    assert linked(WordAligner(pairs), "I do like chocolate", "我喜欢巧克力")["chocolate"] == "巧克力"


@given(st.text("ab {}0X1.\"茶'", min_size=1), st.text("ab {}0.茶", min_size=1), st.randoms(use_true_random=False))
def test_both_sides_get_the_same_placeholders_once_each_and_in_the_sources_order(source, target, rng):
    if pair := augment((source, target), WordAligner([])(source, target), rng):
        ours, theirs = (re.findall("X[1-9]", text) for text in pair)
        assert ours == sorted({*ours}) == sorted(theirs)


def test_a_placeholder_replaces_the_same_word_on_both_sides():
    pair, rng = ("Anna paid the baker.", "Den Bäcker bezahlte Anna."), random.Random(0)
    made = {augment(pair, [((0, 4), (20, 24)), ((14, 19), (4, 10))], rng) for _ in range(3000)}
    assert made >= {
        ("X1 paid the X2.", "Den X2 bezahlte X1."),
        ("Anna paid the X1 baker X2.", "Den X1 Bäcker X2 bezahlte Anna."),
        ("Anna paid the baker. X1", "Den Bäcker bezahlte Anna. X1"),
        ("Anna X1 paid the baker.", "Den Bäcker bezahlte Anna X1."),
    }
    assert any(re.fullmatch(r"Anna paid the (\d{4,})\.Den \1 bezahlte Anna\.", "".join(one)) for one in made)


def test_an_epoch_has_each_pair_once_and_the_given_fraction_of_them_augmented(config, tmp_path):
    result = epochs(config, tmp_path / "data", 2)
    first, second = ({*pairs} - {*PAIRS} for pairs in result)
    for pairs, augmented in zip(result, (first, second), strict=True):
        assert len({*pairs}) == len(pairs) == 1500 and 50 < len(augmented) < 100
        assert all(sorted(COPIED.findall(one)) == sorted(COPIED.findall(other)) != [] for one, other in augmented)
    assert len(first & second) < len(first) / 2 and epochs(config, tmp_path / "again", 2) == result
    config.data.copy_augmentation = 0
    assert sorted(epochs(config, tmp_path / "data")[0]) == sorted(PAIRS[:1500])


def test_augmented_pairs_get_their_corpus_tag_and_noise_which_keeps_the_placeholders(config, corpus, tmp_path):
    config.data.train.tag = "<2de>"
    config.data.mix["fix"] = nmt.CorpusConfig(clean=str(corpus / "train.en"), tag="<fix>")
    augmented = [pair for pair in epochs(config, tmp_path / "data")[0] if "X" in pair[1]]
    assert Counter(source[:6] for source, _ in augmented).keys() == {"<2de> ", "<fix> "}
    corrections = [(source[6:], target) for source, target in augmented if source.startswith("<fix>")]
    assert not [pair for pair in corrections if re.findall(r"X\d", pair[0]) != re.findall(r"X\d", pair[1])]
    assert sum(wrong != right for wrong, right in corrections) > 0.7 * len(corrections) > 35


def test_a_tokenizer_that_cannot_write_a_placeholder_gets_none(config, tmp_path):
    lines, proto = [text for pair in PAIRS for text in pair], io.BytesIO()
    options = {"vocab_size": 200, "character_coverage": 1.0, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=proto, **options)
    (tmp_path / "own.model").write_bytes(proto.getvalue())
    data = prepare(config.data, tmp_path / "data", Tokenizers.from_files(*[tmp_path / "own.model"] * 2))
    texts = data.tokenizers.source.decode(data.pairs.source.lists(np.arange(len(data.pairs))))
    assert texts == [source for source, _ in PAIRS[:1500]]


def test_digits_get_pieces_if_there_is_room_and_are_bytes_otherwise(config, tmp_path):
    def pieces(**options):
        return {*prepare(replace(config.data, **options), tmp_path).tokenizers.source.id_to_token().values()}

    assert {*"X0123456789"} <= pieces()
    with pytest.raises(nmt.UserError) as error:
        pieces(vocab_size=270)
    smallest = int(str(error.value).split()[-1])
    assert "7" not in pieces(vocab_size=smallest)


def test_a_small_corpus_is_left_as_it_is(config, tmp_path):
    config.data.train = nmt.CorpusConfig(path=write_lines(tmp_path / "few", map("\t".join, PAIRS[:200])))
    assert sorted(epochs(config, tmp_path / "data")[0]) == sorted(PAIRS[:200])


@pytest.mark.slow
def test_it_is_on_by_default_and_a_run_resumes_exactly(config, tmp_path):
    whole = model_weights(nmt.fit(replace(config, out=str(tmp_path / "whole"))))
    config.data.copy_augmentation = None
    interrupted_fit(config, after_updates=2)
    torch.testing.assert_close(model_weights(nmt.fit(config)), whole, rtol=0, atol=0)
    config.data.copy_augmentation = 0
    with pytest.raises(nmt.UserError, match=r"data\.copy_augmentation"):
        nmt.fit(config)


def test_a_run_from_before_it_existed_resumes_without_it(config, tmp_path, caplog):
    config.data.copy_augmentation = 0
    whole = model_weights(nmt.fit(replace(config, out=str(tmp_path / "whole"))))
    interrupted_fit(config, after_updates=2)
    with safe_open(path := tmp_path / "run/checkpoints/step-2.safetensors", "pt") as file:
        header = json.loads(file.metadata()["nmt"])
    del header["identity"]["settings"]["data.copy_augmentation"], header["checksum"]
    save_file({name: one.clone() for name, one in load_file(path).items()}, path, {"nmt": json.dumps(header)})
    manifest = json.loads((path := without_checksums(tmp_path / "run/prepared/manifest.json")).read_bytes())
    del manifest["copy_augmentation"]
    path.write_text(json.dumps(manifest | {"format_version": 3}))
    path.with_name("augmented.rows").unlink()
    config.data.copy_augmentation = None
    torch.testing.assert_close(model_weights(nmt.fit(config)), whole, rtol=0, atol=0)
    assert "Using the prepared data" in caplog.text
