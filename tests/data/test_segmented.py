"""Training on text that is already segmented: data.tokenizer=none."""

import re
import shutil
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
import sacrebleu
from helpers import PAIRS, events, interrupted_fit, model_weights, small_run
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

import nmt
from nmt.data.prepare import prepare
from nmt.data.tokenizers.segmented import SegmentedTokenizer
from nmt.formats.model_folder import load_spec

STYLES = {
    "bpe": lambda text: re.sub(r"(\w{3})(?=\w{3})", r"\1@@ ", text),
    "spm": lambda text: re.sub(r"(\w{3})(?=\w{3})", r"\1 ", "▁" + text.replace(" ", " ▁")),
    None: str,
}


def segmented(pairs, style="bpe"):
    return [tuple(map(STYLES[style], pair)) for pair in pairs]


def data_config(pairs, **options):
    return nmt.DataConfig(train=pairs, valid=[("held", "out")], tokenizer="none", **options)


def tokens_of(tokenizer):
    return [*tokenizer.id_to_token().values()][4:]


@pytest.fixture
def config(tmp_path):
    config = small_run(tmp_path, tmp_path / "out", max_steps=4, valid_metric="loss")
    config.data = nmt.DataConfig(train=segmented(PAIRS[:60]), valid=segmented(PAIRS[60:63]), tokenizer="none")
    return config


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters=" \t\r\n"), min_size=1), unique=True))
@example(["</s>", "<s>", "<pad>", "\xa0@@", "ﬁ", "A", "a", "▁", "\u3000", "e\u0301"])
def test_every_token_has_an_id_of_its_own(tokens):
    tokenizer = SegmentedTokenizer(tokens := [token for token in tokens if token != "<unk>"])
    (ids,) = tokenizer.encode([" \t".join(tokens)])
    assert ids == [*range(4, 4 + len(tokens))] and tokenizer.decode([[2, *ids, 3, 0]]) == [" ".join(tokens)]


@pytest.mark.parametrize("joint", [True, False])
def test_the_vocabulary_has_the_tags_and_the_most_frequent_tokens(tmp_path, joint):
    pairs = segmented(PAIRS[:200])
    config = data_config(nmt.CorpusConfig(pairs=pairs, tag="<2de>"), joint_vocab=joint, vocab_size=50)
    data = prepare(config, tmp_path / "out")
    counts = Counter(token for pair in pairs for text in pair[: 1 + joint] for token in text.split())
    tag, *tokens = tokens_of(data.tokenizers.source)
    assert tag == "<2de>" and [counts[token] for token in tokens] == [count for _, count in counts.most_common(45)]
    expected = " ".join(token if token in tokens else "<unk>" for token in pairs[0][0].split())
    assert data.tokenizers.source.decode([data.source.tokens[: data.source.offsets[1]]]) == [f"<2de> {expected}"]
    assert data.tokenizers.joint == joint == ("<2de>" in tokens_of(data.tokenizers.target))


def test_by_default_every_token_is_kept_and_prepared_pieces_are_not_reused(tmp_path):
    config = data_config([(f"a{row} <unk>", f"b{row}") for row in range(5000)])
    prepare(replace(config, tokenizer=None), tmp_path / "out")
    assert prepare(config, tmp_path / "out").tokenizers.source.vocabulary.size == 10_004


def test_the_vocabulary_follows_the_mix(tmp_path):
    config = data_config([("a", "b")] * 3, mix={"c": nmt.CorpusConfig(pairs=[("c", "d")], weight=4)}, vocab_size=6)
    assert tokens_of(prepare(config, tmp_path / "out").tokenizers.source) == ["c", "d"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"copy_augmentation": 0.1}, "without placeholders"),
        ({"train": nmt.CorpusConfig(pairs=PAIRS, transforms=["noise"])}, "data.train uses noise"),
        ({"train": nmt.CorpusConfig(pairs=PAIRS, transforms=["sample_subwords"])}, "uses sample_subwords"),
        ({"target_tokenizer": "de.model"}, "for both sides"),
        ({"vocab_size": 4}, "above 4"),
        ({"tokenizer": "a.segmented.json", "target_tokenizer": "de.model"}, "different kinds"),
        ({"tokenizer": "absent.segmented.json"}, "cannot read"),
    ],
)
def test_what_cannot_work_is_rejected(config, options, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(replace(config, data=replace(config.data, **options)))


@pytest.mark.slow
@pytest.mark.parametrize(("style", "tokenizer"), [("bpe", "none"), ("spm", "none"), (None, "none"), ("bpe", None)])
def test_validation_scores_whole_words(config, style, tokenizer, monkeypatch, caplog):
    outputs = [" ".join(target.split()[:-2]) for _, target in PAIRS[60:63]]
    hypotheses = [Mock(text=STYLES[style](output)) for output in outputs]
    monkeypatch.setattr("nmt.train.validation._SetValidator._translate", lambda *_: hypotheses)
    config.data.train, config.data.valid = segmented(PAIRS[:60], style), segmented(PAIRS[60:63], style)
    config.data.tokenizer = tokenizer
    out, expected = nmt.fit(config), sacrebleu.corpus_bleu(outputs, [[target for _, target in PAIRS[60:63]]])
    assert events(out, "valid")[0]["bleu"] == pytest.approx(expected.score, abs=0.01)
    assert load_spec(out).usage.subwords == (tokenizer and style)
    assert ("already split into subwords (@@)" in caplog.text) == (tokenizer is None)


@pytest.mark.slow
def test_a_run_resumes_and_shares_its_vocabulary(config, tmp_path, caplog):
    config.data.vocab_size = 40
    whole = nmt.fit(replace(config, out=str(tmp_path / "whole")))
    assert re.search(r"\d+% of the target tokens of data.train are <unk>", caplog.text)
    interrupted_fit(config, after_updates=2)
    with pytest.raises(nmt.UserError, match=r"data\.tokenizer was none, and is now unset"):
        nmt.fit(replace(config, data=replace(config.data, tokenizer=None)))
    shutil.rmtree(tmp_path / "out/prepared")
    assert_close(model_weights(nmt.fit(config)), model_weights(whole), rtol=0, atol=0)
    config.data.train, config.data.tokenizer = segmented(PAIRS[100:150]), str(whole / "tokenizer.segmented.json")
    other = nmt.fit(replace(config, out=str(tmp_path / "other")))
    assert load_spec(other).tokenizers.digest() == load_spec(whole).tokenizers.digest()


@pytest.mark.slow
def test_fine_tuning_adds_tokens_only_if_many_are_unknown(config, tmp_path):
    config.init, config.data.tokenizer = str(nmt.fit(config)), None
    before, known = tokens_of(load_spec(tmp_path / "out").tokenizers.source), config.data.train.pairs
    for name, pairs, added in ("few", [*known, ("x@@ y", "y")], []), ("many", [("x@@ y", "y")], ["y", "x@@"]):
        config.out, config.data.train = str(tmp_path / name), nmt.CorpusConfig(pairs=pairs, tag="<new>")
        spec = load_spec(nmt.fit(config))
        assert tokens_of(spec.tokenizers.source) == [*before, "<new>", *added] and spec.usage.subwords == "bpe"
