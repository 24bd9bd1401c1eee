"""Source factors in the data: spreading labels over tokens, and keeping them aligned."""

import gzip
import io
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from pretrained import checkpoint
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from nmt.data.binarize import add_labels
from nmt.data.config import CorpusConfig, DataConfig
from nmt.data.prepare import prepare
from nmt.data.tokenizers.factors import Factors, LabeledSource
from nmt.data.tokenizers.segmented import SegmentedTokenizer
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizers
from nmt.data.tokenizers.vocabulary import TOKEN_BITS, token_ids
from nmt.errors import UserError
from nmt.formats.model_folder import load_spec
from nmt.models.layers.embeddings import FactoredEmbedding, embedding

NUMBERS = Factors((tuple(str(number) for number in range(1, 20)),))  # word i has the label i, whose id is i
WORDS = ["the", "house", "Zürich", "1,000", "it's", "unbelievable", "...", "猫", "a", "ﬁne"]


def random_lines(count, gaps=(" ", " ", "  ", "\t", "\xa0", " \u2009")):
    rng = random.Random(0)
    return [
        "".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(rng.randint(1, 9))).strip() for _ in range(count)
    ]


def spread(tokenizers, text, prefix=""):
    """Each token's label, which is the number of its word."""
    ids, labels = tokenizers.source.encode([prefix + text]), " ".join(NUMBERS.labels[0][: len(text.split())])
    (labeled,) = replace(tokenizers, factors=NUMBERS).with_labels(ids, [LabeledSource(prefix, text, [labels])])
    assert list(map(token_ids, labeled)) == ids[0]
    return [token >> TOKEN_BITS for token in labeled]


@pytest.mark.parametrize("prefix", ["", "to German: "])
@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {},
        {"add_dummy_prefix": False},
    ],
)
def test_labels_follow_the_offsets_of_sentencepiece(options, prefix):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(random_lines(300)),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    processor, tokenizer = (
        SentencePieceProcessor(model_proto=model.getvalue()),
        SentencePieceTokenizer(model.getvalue()),
    )
    for text in random_lines(100):
        line, labels = prefix + text, spread(Tokenizers(tokenizer, tokenizer), text, prefix)
        offsets = processor.encode(line, return_type="offset_mapping")["offsets"]
        for label, (start, end) in zip(labels, offsets, strict=True):
            if len(line[start:end].split()) == 1:  # a space, or a token in two words, could go either way
                assert label == len(line[len(prefix) : end].split())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_each_word_of_an_imported_tokenizer_gets_its_label(family):
    tokenizers = load_spec(checkpoint(family)).tokenizers
    for text in random_lines(50, gaps=" "):
        words, labels = ["say:", *text.split()], spread(tokenizers, text, "say: ")
        ends = [len(ids) for ids in tokenizers.source.encode([" ".join(words[: i + 1]) for i in range(len(words))])]
        assert labels == np.repeat(np.arange(len(words)), np.diff([0, *ends])).tolist()


def test_segmented_tokens_tags_and_unseen_labels(caplog):
    tokenizer = SegmentedTokenizer(["a"])
    tokenizers = Tokenizers(tokenizer, tokenizer, factors=NUMBERS)
    assert spread(tokenizers, "un@@ known a\xa0a a", "<bt> ") == [0, 1, 2, 4, 5]
    for tag in ("<2de>", "<bt>"):
        (labeled,) = add_labels([[1, 4, 4]], [(f"{tag} a a", "b", "1 2 3")], "", tokenizers)
        assert [token >> TOKEN_BITS for token in labeled] == [0, 2, 3]
    assert tokenizers.with_labels([[4, 4]], [LabeledSource("", "a a", ["new 1"])]) == [[4, 4 + (1 << TOKEN_BITS)]]
    assert "such as 'new'" in caplog.text


def test_the_embedding_sums_the_token_and_its_labels():
    tokenizer, factors = SegmentedTokenizer(["a"]), Factors((("N", "V"), ("x", "y", "z")))
    table = FactoredEmbedding(embedding(5, 8), factors.sizes)
    first, second = (one.weight.data.normal_() for one in table.factors)
    ids = Tokenizers(tokenizer, tokenizer, factors=factors).with_labels(
        [[4, 1]], [LabeledSource("", "a b", ["V N", "x z"])]
    )
    torch.testing.assert_close(table(torch.tensor(ids[0])), table.weight[[4, 1]] + first[[2, 1]] + second[[1, 3]])


def test_too_many_combinations_are_refused():
    with pytest.raises(UserError, match="too many combinations"):
        Factors().extended({"data.train": [[" ".join(map(str, range(1100)))] * 4]}, 4)


def test_factors_in_another_order_are_refused():
    with pytest.raises(UserError, match="factor 1 of second has the labels of factor 2"):
        Factors().extended({"first": [["N V", "x X"]], "second": [["x x", "N N"]]}, 2)
    assert Factors().extended({"first": [["N", "x"]], "second": [["Nomen", "x"]]}, 2).labels == (("N", "Nomen"), ("x",))


def test_dropped_and_held_out_pairs_shift_no_label(tmp_path):
    """A word's label is the word in capitals."""
    rng = random.Random(0)
    sources = [" ".join(rng.choices("abcdefg", k=rng.choice([0, 3, 4, 5, 30]))) for _ in range(400)]
    targets = [rng.choice(["", source, "t", "u"]) for source in sources]
    for name, lines in {"src": sources, "tgt": targets}.items():
        (tmp_path / name).write_text("\n".join(lines).replace("a b", "a\tb") + "\n")
    (tmp_path / "pos.gz").write_bytes(gzip.compress(("\ufeff" + "\r\n".join(sources).upper()).encode()))
    src, tgt, pos = (str(tmp_path / name) for name in ("src", "tgt", "pos.gz"))
    corpus = CorpusConfig(src=src, tgt=tgt, factors=pos, tag="<x>", transforms=["skip_unchanged"])
    data = prepare(config := DataConfig(train=corpus, tokenizer="none", max_length=10), tmp_path / "out")
    pieces, labels = data.tokenizers.source.id_to_token(), ("", *data.tokenizers.factors.labels[0])
    stored = {(pieces[token_ids(token)], labels[token >> TOKEN_BITS]) for token in data.source.tokens.tolist()}
    assert stored == {("<x>", ""), ("</s>", ""), *zip("abcdefg", "ABCDEFG", strict=True)}
    assert data.valid
    assert all(source.upper().split() == line.split() for source, _, line in data.valid)
    (tmp_path / "pos.gz").write_bytes(gzip.compress("\n".join([*sources[:6], "A", *sources[7:]]).encode()))
    with pytest.raises(UserError, match=r"pos.gz, line 7 has 1 label"):
        prepare(config, tmp_path / "out")


def test_a_reversed_corpus_loses_the_held_out_pairs(tmp_path):
    pairs, labels = [(f"a{number}", f"b{number}") for number in range(100)], ["N"] * 100
    back = CorpusConfig(pairs=[pair[::-1] for pair in pairs], factor_lines=labels)
    config = DataConfig(train=CorpusConfig(pairs=pairs, factor_lines=labels), mix={"back": back}, tokenizer="none")
    assert prepare(config, tmp_path).sizes == {"data.train": 95, "data.mix.back": 95}


def test_one_source_with_other_labels_is_another_example(tmp_path):
    corpus = CorpusConfig(pairs=[("a", "b")] * 100, factor_lines=[str(number) for number in range(100)])
    data = prepare(DataConfig(train=corpus, tokenizer="none"), tmp_path)
    assert (len(data.valid), data.sizes["data.train"]) == (5, 95)
