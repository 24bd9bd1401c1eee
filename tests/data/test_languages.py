"""Several languages: temperature sampling, and a vocabulary that covers a small language."""

import io
import random
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from data_loading import epochs
from helpers import PAIRS, interrupted_fit, model_weights, small_run, write_lines
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from xopen import xopen

import nmt
from nmt.data.build_vocabulary import report_coverage
from nmt.data.prepare import prepare
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizers
from nmt.data.tokenizers.training import train_tokenizers
from nmt.formats.model_folder import load_spec

_TO_CYRILLIC = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопщрстувшжыз")
CYRILLIC = [(source, target.lower().translate(_TO_CYRILLIC)) for source, target in PAIRS[:100]]
HAN = [(PAIRS[row][0], "".join(chr(0x4E00 + (row * 7 + at * at) % 150) for at in range(4))) for row in range(60)]


@pytest.fixture
def data(tmp_path):
    """Makes a DataConfig from lists of pairs. The first is data.train, and the named ones are data.mix."""

    def corpus(name, pairs):
        source, target = (write_lines(tmp_path / f"{name}.{side}", [pair[side] for pair in pairs]) for side in (0, 1))
        return nmt.CorpusConfig(src=source, tgt=target)

    def data(train, mix=None, **options):
        mix = {name: corpus(name, pairs) for name, pairs in (mix or {}).items()}
        return nmt.DataConfig(train=corpus("train", train), valid=corpus("valid", PAIRS[-3:]), mix=mix, **options)

    return data


def target_pieces(tokenizers, pairs):
    processor = SentencePieceProcessor(model_proto=tokenizers.target.to_bytes())
    return [piece for _, target in pairs for piece in processor.encode(target, out_type=str)]


def byte_share(tokenizers, pairs):
    pieces = target_pieces(tokenizers, pairs)
    return sum(piece.startswith("<0x") for piece in pieces) / len(pieces)


@given(st.lists(st.tuples(st.integers(1, 10**8), st.floats(0.01, 100)), min_size=2, max_size=5), st.floats(1, 100))
def test_shares_follow_the_formula_and_the_epoch_keeps_its_size(corpora, temperature):
    train, *mix = (nmt.CorpusConfig(weight=weight) for _, weight in corpora)
    config = nmt.DataConfig(train=train, mix=dict(zip("abcd", mix, strict=False)), temperature=temperature)
    sizes = dict(zip(config.corpora(), (size for size, _ in corpora), strict=True))
    shares = [weight * size ** (1 / temperature) for size, weight in corpora]
    epoch = sum(weight * size for size, weight in corpora)
    found = [passes * sizes[key] for key, passes in config.passes(sizes).items()]
    assert found == pytest.approx([epoch * share / sum(shares) for share in shares])
    assert [*replace(config, temperature=1).passes(sizes).values()] == [weight for _, weight in corpora]


def test_an_epoch_has_the_shares_that_the_log_shows(data, tmp_path, caplog):
    config = nmt.TrainConfig(data=data(PAIRS[:360], {"han": HAN[:40]}, temperature=2, vocab_size=600, batch_tokens=500))
    counts = Counter(epochs(config, tmp_path / "out")[0])
    assert sum(counts[pair] for pair in HAN) == 100 == counts.total() - 300  # √360 : √40 is 3 : 1
    assert "300 from data.train (75.0%, passes: 0.83), 100 from data.mix.han (25.0%, passes: 2.5)" in caplog.text


@pytest.mark.slow
def test_a_run_resumes_only_at_its_own_temperature(data, short_corpus, tmp_path):
    config = small_run(short_corpus, tmp_path / "whole", max_steps=4, valid_metric="loss")
    config.data = data(PAIRS[:100], {"han": HAN[:10]}, temperature=5, vocab_size=500)
    whole, config.out = model_weights(nmt.fit(config)), str(tmp_path / "interrupted")
    interrupted_fit(config, after_updates=2)
    with pytest.raises(nmt.UserError, match=r"data\.temperature was 5, and is now 2"):
        nmt.fit(replace(config, data=replace(config.data, temperature=2)))
    torch.testing.assert_close(model_weights(nmt.fit(config)), whole, rtol=0, atol=0)


@pytest.mark.parametrize(("temperature", "message"), [(5, "no effect on one corpus"), (0.3, "at least 1")])
def test_a_temperature_that_makes_no_sense_is_rejected(data, tmp_path, temperature, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(nmt.TrainConfig(out=str(tmp_path / "out"), data=data(PAIRS[:9], temperature=temperature)))


def test_the_vocabulary_follows_the_mix(data, tmp_path):
    config = data(PAIRS, {"small": CYRILLIC}, vocab_size=600)
    weighted = replace(config, mix={"small": replace(config.mix["small"], weight=4)})
    plain, *favoured = (  # in one folder, whose vocabulary must not be reused
        len(target_pieces(prepare(one, tmp_path / "out").tokenizers, CYRILLIC))
        for one in (config, replace(config, temperature=5), weighted)
    )
    assert max(favoured) < 0.8 * plain


@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize("is_one_file", [True, False])
def test_a_small_language_gets_pieces_for_its_characters(data, tmp_path, joint, is_one_file):
    large = PAIRS * 4
    corpora = ([*large, *HAN], None) if is_one_file else (large, {"han": HAN})
    tokenizers = prepare(data(*corpora, vocab_size=700, joint_vocab=joint), tmp_path / "out").tokenizers
    assert byte_share(tokenizers, HAN) == 0
    assert byte_share(train_tokenizers([*large, *HAN], 700, joint), HAN) > 0.3
    assert byte_share(tokenizers, PAIRS) == 0 and tokenizers.target.vocabulary.size <= 700


def test_a_corpus_that_the_sample_misses_is_still_covered(data, tmp_path, monkeypatch):
    monkeypatch.setattr("nmt.data.build_vocabulary._SAMPLE_CHARACTERS", 20_000)
    assert byte_share(prepare(data(PAIRS, {"han": HAN}, vocab_size=700), tmp_path / "out").tokenizers, HAN) == 0


def test_stray_characters_leave_a_vocabulary_as_it_is(data, tmp_path):
    pairs = [*PAIRS, ("Dvořák paid in Łódź.", "他说 “да” 🙂")]
    parent = prepare(data(pairs, vocab_size=500), tmp_path / "parent").tokenizers
    assert parent.digest() == train_tokenizers(pairs, 500, joint=True).digest()
    tuning = [*PAIRS[:200], *HAN[:5], *((f"{source} Café?", target) for source, target in PAIRS[:40])]
    assert prepare(data(tuning), tmp_path / "child", parent, extend=True).tokenizers.digest() == parent.digest()


def test_bytes_that_remain_are_reported(data, tmp_path, caplog):
    given = train_tokenizers(PAIRS, 500, joint=True)
    report_coverage(prepare(data(PAIRS[:100], {"han": HAN}), tmp_path / "out", given))
    assert re.findall(r"\d+% of the \w+ tokens of \S+", caplog.text) == [
        f"{byte_share(given, HAN):.0%} of the target tokens of data.mix.han"
    ]


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize("byte_fallback", [True, False])
def test_a_child_language_gets_subwords_and_the_parents_text_is_unchanged(data, tmp_path, algorithm, byte_fallback):
    lines, model = [text for pair in PAIRS for text in pair], io.BytesIO()
    options = {"model_type": algorithm, "byte_fallback": byte_fallback, "hard_vocab_limit": False, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, vocab_size=450, **options)
    old = SentencePieceTokenizer(model.getvalue())
    child = [(source, f"{target} — ?") for source, target in CYRILLIC]
    grown = prepare(data(child), tmp_path / "out", Tokenizers(old, old), extend=True).tokenizers
    lines += ["Who — me?"] * byte_fallback
    assert grown.target.encode(lines) == old.encode(lines)
    assert old.id_to_token().items() <= grown.target.id_to_token().items()
    targets = [target for _, target in CYRILLIC]
    assert grown.target.decode(grown.target.encode(targets)) == targets
    assert byte_share(grown, CYRILLIC) < 0.01 and len(target_pieces(grown, CYRILLIC)) < 0.4 * len("".join(targets))


@pytest.mark.slow
def test_a_grown_model_starts_as_its_parent(data, trained, translator, tmp_path):
    config = nmt.TrainConfig(init=str(trained), out=str(tmp_path / "out"), data=data(CYRILLIC), precision="fp32")
    config.train.max_steps, config.optim.lr, config.data.train.transforms = 1, 1e-30, ["sample_subwords"]
    before, sources = load_spec(trained).tokenizers, [source for source, _ in PAIRS[:20]]
    assert byte_share(load_spec(nmt.fit(config)).tokenizers, CYRILLIC) < 0.01 < byte_share(before, CYRILLIC)
    with nmt.Translator.load(config.out, devices="cpu", precision="fp32") as child:
        assert child.translate(sources, beam=1) == translator.translate(sources, beam=1)
    config.out, config.data.grow_vocab = str(tmp_path / "kept"), False
    assert load_spec(nmt.fit(config)).tokenizers.digest() == before.digest()


@pytest.mark.slow
@pytest.mark.parametrize("language", ["Chinese", "Ukrainian"])
def test_300_real_pairs_beside_30_000_german_ones_are_not_bytes(data, real_data, tmp_path, language):
    def sample(name, count):
        with xopen(real_data / name, encoding="utf-8", threads=0) as file:
            rows = [line.rstrip("\n").split("\t")[:2] for line in file]
        return [(row[0], row[-1]) for row in random.Random(0).sample(rows, count)]

    german = sample("tatoeba/en-de.train.tsv.gz", 30_000)
    small = sample("tatoeba/en-zh.train.tsv.gz" if language == "Chinese" else "ua-gec/train.tgt.gz", 300)
    for train, mix, temperature in (german, {"s": small}, 1), (german, {"s": small}, 5), (german + small, None, 1):
        assert byte_share(prepare(data(train, mix, temperature=temperature), tmp_path / "mix").tokenizers, small) < 0.1
    parent = prepare(data(german), tmp_path / "parent").tokenizers
    child = prepare(data(small), tmp_path / "child", parent, extend=True).tokenizers
    assert byte_share(child, small) < 0.1 and target_pieces(child, german) == target_pieces(parent, german)
