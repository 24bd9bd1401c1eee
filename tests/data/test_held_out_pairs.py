"""Validation pairs stay out of the training data, and dropped pairs are reported."""

import random
from dataclasses import replace

import pytest
from helpers import PAIRS, UNSEEN, write_lines

import nmt
from nmt.data.prepare import prepare


def aligned(stem, pairs, **options):
    src, tgt = (write_lines(stem.with_suffix(f".{side}"), [pair[side] for pair in pairs]) for side in (0, 1))
    return nmt.CorpusConfig(src=src, tgt=tgt, **options)


def trained_on(data):
    sides = [(data.tokenizers.source, data.source), (data.tokenizers.target, data.target)]
    return list(
        zip(*(tokenizer.decode(text.lists(text.offsets.argsort()[:-1])) for tokenizer, text in sides), strict=True)
    )


@pytest.mark.parametrize("seed", range(6))
def test_no_held_out_source_is_trained_on(tmp_path, seed):
    rng = random.Random(seed)
    distinct, repeats = [(200, 3), (10, 100), (2, 40), (300, 1), (60, 8), (200, 2)][seed]
    pairs = PAIRS[:distinct] * repeats
    if seed > 2:  # one very frequent sentence, other translations, and other letter case
        pairs += [("Thank you.", "Danke.")] * 400 + [(source.upper(), "Anders.") for source, _ in PAIRS[:distinct]]
    rng.shuffle(pairs)
    config = nmt.DataConfig(train=aligned(tmp_path / "train", pairs), vocab_size=350)
    config.mix = {"back": aligned(tmp_path / "back", [pair[::-1] for pair in pairs])}
    data = prepare(config, tmp_path / "prepared")
    held_out, training = {source.lower() for source, _ in data.valid}, trained_on(data)
    assert held_out and held_out.isdisjoint(text.lower() for pair in training for text in pair)
    assert training[: data.sizes["data.train"]] == [pair for pair in pairs if pair[0].lower() not in held_out]
    assert data.sizes["data.train"] >= len(pairs) * (0.9 if distinct > 2 else 0.5)


def test_a_given_validation_set_that_is_trained_on_is_a_warning(tmp_path, caplog):
    train = aligned(tmp_path / "train", PAIRS[:100])
    prepare(nmt.DataConfig(train=train, valid=aligned(tmp_path / "apart", PAIRS[100:120])), tmp_path / "a")
    assert "also trained on" not in caplog.text
    prepare(nmt.DataConfig(train=train, valid=aligned(tmp_path / "half", PAIRS[90:110])), tmp_path / "b")
    assert "50% of the sources of data.valid are also trained on" in caplog.text


@pytest.mark.parametrize(("long", "level"), [(97, "WARNING"), (1, "INFO")])
def test_losing_many_pairs_to_max_length_is_a_warning(tmp_path, caplog, long, level):
    pairs = [(source * 30, target) for source, target in PAIRS[:long]] + PAIRS[long:100]
    config = nmt.DataConfig(train=aligned(tmp_path / "train", pairs), valid=aligned(tmp_path / "valid", UNSEEN))
    prepare(replace(config, max_length=100), tmp_path / "prepared")
    assert [record.levelname for record in caplog.records if f"Skipped {long} training" in record.message] == [level]
