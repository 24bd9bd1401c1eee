"""Subword regularization, compared with SentencePiece's own."""

import io
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, PAIRS, interrupted_fit, model_weights, small_run, write_lines
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch.testing import assert_close

import nmt
from nmt.data.prepare import prepare
from nmt.data.store import Sentences
from nmt.data.subword_regularization import make_subword_sampler
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer
from nmt.data.tokenizers.training import train_tokenizers
from nmt.parallel.ranks import Ranks
from nmt.train import loader

LINES = [text for pair in PAIRS[:300] for text in pair]
ODD = ["", "a", "  the  baker ", "the▁baker", "李 ½ ﬁ 🙂 the", "<s> </s> <unk> <0x41>", "the" * 60, "the\tbaker\0"]


def own_model(kind, **options):
    model, options = io.BytesIO(), {"vocab_size": 150, "hard_vocab_limit": False, "minloglevel": 2} | options
    SentencePieceTrainer.train(sentence_iterator=iter(LINES), model_writer=model, model_type=kind, **options)
    return model.getvalue()


def sample(tokenizer, texts, strength):
    count, sentences = len(texts), Sentences.from_ids(tokenizer.encode(texts), tokenizer.vocabulary)
    seeds = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
    sampled = make_subword_sampler(tokenizer)(sentences, seeds, np.full(count, strength), np.zeros(count, dtype=int))
    return sampled.lists(np.arange(count))


@pytest.fixture
def config(corpus, tmp_path):
    config = small_run(corpus, tmp_path / "run", max_steps=8)
    path = write_lines(tmp_path / "train.tsv", ["\t".join(pair) for pair in PAIRS[:60]])
    config.data.train, config.data.valid = (
        nmt.CorpusConfig(path=path, transforms=["sample_subwords"]),
        nmt.CorpusConfig(),
    )
    config.data.vocab_size, config.data.batch_tokens = 420, 1000
    return config


def epochs(config, folder, count):
    """Each epoch's pairs as ids, in the order of their pool, and the data."""
    with loader.data_loader(config, prepare(config.data, folder), Ranks(CPU)) as (batches, data):
        result = []
        for epoch in range(1, count + 1):
            while batches.epochs < epoch:
                next(batches)
            sides = (map(tuple, side.lists(np.arange(len(side)))) for side in vars(batches.pairs).values())
            result.append(list(zip(*sides, strict=True)))
    return result, data


def texts(pairs, data):
    return [
        (*data.tokenizers.source.decode([source]), *data.tokenizers.target.decode([target])) for source, target in pairs
    ]


@pytest.mark.parametrize(("kind", "strength", "alpha"), [("bpe", 0.2, 0.2), ("unigram", 0.15, 0.1)])
def test_splits_are_as_frequent_as_sentencepiece_makes_them(kind, strength, alpha):
    model, draws = own_model(kind), 10_000
    for text in ("the baker", "Lehrerin"):
        ours = sample(SentencePieceTokenizer(model), [text] * draws, strength)
        theirs = SentencePieceProcessor(model_proto=model).encode(
            [text] * draws, enable_sampling=True, alpha=alpha, nbest_size=-1, num_threads=1
        )
        ours, theirs = Counter(map(tuple, ours)), Counter(map(tuple, theirs))
        assert len(theirs) > 2
        # Six standard deviations, because SentencePiece's draws differ in each process.
        assert all(
            abs(ours[split] - theirs[split]) <= 6 * (ours[split] + theirs[split]) ** 0.5 for split in ours | theirs
        )


@pytest.mark.parametrize("kind", ["ours", "bpe", "unigram"])
@pytest.mark.parametrize("options", [{}, {"split_by_whitespace": False, "user_defined_symbols": ["aker"]}])
def test_the_text_stays_and_the_weakest_sampling_is_the_default_split(kind, options):
    if kind == "ours":
        tokenizer = train_tokenizers(PAIRS[:300], 450, True, options.get("user_defined_symbols", ())).source
    else:
        tokenizer = SentencePieceTokenizer(own_model(kind, **options))
    lines = LINES[:100] + ODD * 10
    plain = tokenizer.encode(lines)
    for strength in (0.1, 0.99):
        sampled = sample(tokenizer, lines, strength)
        assert sampled != plain and tokenizer.decode(sampled) == tokenizer.decode(plain)
    assert sample(tokenizer, lines, 0) == plain and sample(tokenizer, LINES[:100], 1e-8) == plain[:100]


@pytest.mark.slow
def test_both_sides_are_new_in_each_epoch_and_the_same_in_a_worker(config, tmp_path, monkeypatch):
    config.data.joint_vocab = False
    plain = write_lines(tmp_path / "plain.tsv", ["\t".join(pair) for pair in PAIRS[60:70]])
    config.data.mix = {"plain": nmt.CorpusConfig(path=plain)}
    (first, second), data = epochs(config, tmp_path / "data", 2)
    assert sorted(texts(first, data)) == sorted(texts(second, data)) == sorted({*PAIRS[:70]} - {*data.valid})
    assert sorted(texts({*first} & {*second}, data)) == sorted(PAIRS[60:70])
    for side in (0, 1):
        assert len({pair[side] for pair in first} & {pair[side] for pair in second}) < 20
    monkeypatch.setitem(loader._THREADS_PER_WORKER, "cpu", torch.get_num_threads())
    assert epochs(config, tmp_path / "data", 2)[0] == [first, second]


def test_a_pair_that_grows_too_long_stays_as_it_was(config, tmp_path):
    config.data.train.sampling, config.data.max_length = 0.3, 40
    (pairs,), data = epochs(config, tmp_path / "data", 1)
    plain = [tuple(map(tuple, data.tokenizers.source.encode(pair))) for pair in texts(pairs, data)]
    assert len(pairs) == len(data.source) and max(len(side) for pair in pairs for side in pair) <= 40
    assert 0 < len({*pairs} & {*plain}) < len(pairs)


def test_sampling_follows_the_noise_and_splits_copies_alike(config, tmp_path):
    config.data.train.transforms = ["from_target", "noise"]
    config.data.train.noise.rate = 0.1
    (noisy,), data = epochs(config, tmp_path / "data", 1)
    config.data.train.transforms.append("sample_subwords")
    (sampled,), sampled_data = epochs(config, tmp_path / "data", 1)
    assert sampled != noisy and texts(sampled, data) == texts(noisy, data) and sampled_data.valid == data.valid
    copies = [ids for ids, (source, target) in zip(sampled, texts(sampled, data), strict=True) if source == target]
    assert copies and all(source == target for source, target in copies)


def test_a_run_resumes_exactly_and_only_with_its_own_strength(config, tmp_path):
    whole = nmt.fit(config)
    config.out = str(tmp_path / "interrupted")
    interrupted_fit(config, after_updates=5)
    with pytest.raises(nmt.UserError, match=r"data\.train\.sampling was 0\.1, and is now 0\.2"):
        nmt.fit(replace(config, data=replace(config.data, train=replace(config.data.train, sampling=0.2))))
    assert_close(model_weights(nmt.fit(config)), model_weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["char", "word"])
def test_a_tokenizer_that_cannot_sample_is_rejected_before_the_text_is_read(config, tmp_path, kind):
    (tmp_path / "own.model").write_bytes(own_model(kind))
    config.data.tokenizer, config.data.train.path = str(tmp_path / "own.model"), "missing"
    with pytest.raises(nmt.UserError, match=r"words or characters; remove it from data\.train\.transforms"):
        nmt.fit(config)


def test_contradictory_options_are_rejected(config):
    config.data.valid = config.data.train
    with pytest.raises(nmt.UserError, match="validation never samples"):
        nmt.fit(config)
    config.data.train = replace(config.data.train, transforms=None, sampling=0.2)
    with pytest.raises(nmt.UserError, match="sampling has no effect"):
        nmt.fit(config)
