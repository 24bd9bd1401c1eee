import io

import pytest
from helpers import PAIRS
from hypothesis import example, given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from nmt import UserError
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer
from nmt.data.tokenizers.training import train_tokenizers


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizers(PAIRS, 400, joint=True).source


@given(st.text(st.characters(codec="utf-8", exclude_characters="\n")) | st.text("a ▁\t"))
@example("【x】 ½ ﬁ 🙂 你好  two  spaces ")
@example("▁a ▁ b▁▁")
@example("<s> </s> <unk> <pad> <0x41> \0\r")
def test_any_text_comes_back_unchanged(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode([ids]) == [text]
    assert not {*tokenizer.vocabulary.suppressed_tokens, tokenizer.vocabulary.eos} & set(ids)


def test_generated_bytes_still_make_one_line_of_valid_text(tokenizer):
    pieces = SentencePieceProcessor(model_proto=tokenizer.to_bytes())
    ids = [pieces.piece_to_id(f"<0x{byte:02X}>") for byte in b"a\nb\xe4\xbd"]
    assert tokenizer.decode([ids])[0].rstrip("\ufffd") == "a b"


def test_a_small_corpus_gets_a_smaller_vocabulary_and_a_note(caplog):
    assert train_tokenizers(PAIRS[:3], 32_000, joint=True).source.vocabulary.size < 1000
    assert "vocabulary is smaller" in caplog.text


def test_too_small_a_vocabulary_names_the_option():
    with pytest.raises(UserError, match=r"raise data\.vocab_size above \d+"):
        train_tokenizers(PAIRS, 100, joint=True)


@pytest.mark.parametrize(("special", "added"), [({}, 1), ({"pad_id": 3}, 0), ({"bos_id": -1, "eos_id": -1}, 3)])
def test_a_users_model_has_one_id_for_each_symbol(special, added):
    model = io.BytesIO()
    sentences = (source for source, _ in PAIRS)
    SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, vocab_size=80, minloglevel=2, **special)
    tokenizer = SentencePieceTokenizer(model.getvalue())
    vocabulary, [ids] = tokenizer.vocabulary, tokenizer.encode([PAIRS[0][0]])
    assert ids == SentencePieceProcessor(model_proto=model.getvalue()).encode(PAIRS[0][0])
    assert vocabulary.size == 80 + added
    assert len({vocabulary.pad, vocabulary.bos, vocabulary.eos} & set(range(vocabulary.size)) - set(ids)) == 3
    assert tokenizer.decode([[vocabulary.bos, *ids, vocabulary.eos, vocabulary.pad]]) == [PAIRS[0][0]]


@pytest.mark.parametrize("content", [b"", b"piece\t1\n"])
def test_a_file_that_is_no_model_is_rejected(tmp_path, content):
    (tmp_path / "m.vocab").write_bytes(content)
    with pytest.raises(UserError, match="not a SentencePiece model"):
        SentencePieceTokenizer.load(tmp_path / "m.vocab")
