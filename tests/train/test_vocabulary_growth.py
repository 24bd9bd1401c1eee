"""Fine-tuning on text with characters that the model's tokenizer lacks."""

import io
import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import PAIRS, interrupted_fit, model_weights, small_run, write_lines
from pretrained import checkpoint, copy_of, pytestmark, t5_small  # noqa: F401
from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import nmt
from nmt.data.prepared import open_prepared
from nmt.formats.model_folder import load_spec, read_tensors

KNOWN = PAIRS[:20]
POLISH = [("Dvořák paid in Łódź.", "Zażółć gęślą jaźń."), ("The dog {ran}.", "Příliš žluťoučký kůň.")]


def tuning(init, folder, out="out", pairs=(*KNOWN, *POLISH), **loop):
    for name in ("train", "valid"):
        for end, side in zip(("en", "de"), zip(*pairs[-2 * (name == "valid") :], strict=True), strict=True):
            write_lines(folder / f"{name}.{end}", side)
    config = small_run(folder, folder / out, **{"max_steps": 1, "valid_metric": "loss", "valid_samples": 0} | loop)
    return replace(config, init=str(init), model="transformer_small")


def own_model(folder, model_type, **ids):
    """Trained with a user's SentencePiece model, which has no byte fallback."""
    lines, proto = [text for pair in PAIRS[:400] for text in pair], io.BytesIO()
    options = {"vocab_size": 120, "character_coverage": 1.0, "minloglevel": 2, "model_type": model_type}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=proto, **options, **ids)
    (folder / "own.model").write_bytes(proto.getvalue())
    config = replace(tuning("", folder, "own", KNOWN), init=None, model=nmt.LSTMConfig(width=16, embedding_width=16))
    config.data.tokenizer = str(folder / "own.model")
    return nmt.fit(config)


def t5_with(folder, model, trainer, decoder):
    """Its tokenizer.json has another kind of model than T5's own."""
    init, pipeline = copy_of("t5", folder, ["spiece.model"]), Tokenizer(model)
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.WhitespaceSplit(), decoder
    trainer.special_tokens, trainer.vocab_size, trainer.show_progress = ["<pad>", "</s>", "<unk>"], 190, False
    pipeline.train_from_iterator([text for pair in PAIRS[:400] for text in pair], trainer)
    pipeline.save(str(init / "tokenizer.json"))
    return init


def marian_with_a_short_table(folder):
    """As in OPUS-MT, SentencePiece has a piece that vocab.json lacks."""
    ids = json.loads((path := copy_of("marian", folder) / "vocab.json").read_bytes())
    ids["unused"] = ids.pop("▁do")
    path.write_text(json.dumps(ids))
    return path.parent


INITS = {
    "t5": lambda folder: copy_of("t5", folder),
    "t5-spiece": lambda folder: copy_of("t5", folder, ["tokenizer.json"]),
    "t5-bpe": lambda folder: t5_with(
        folder,
        models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"),
        trainers.BpeTrainer(end_of_word_suffix="</w>"),
        decoders.BPEDecoder(),
    ),
    "t5-wordpiece": lambda folder: t5_with(
        folder, models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer(), decoders.WordPiece()
    ),
    "flan": lambda folder: copy_of("flan", folder),
    "marian": marian_with_a_short_table,
    "marian-separate": lambda folder: copy_of("marian-separate", folder),
    "own-unigram": lambda folder: own_model(folder, "unigram"),
    "own-bpe": lambda folder: own_model(folder, "bpe", bos_id=-1, eos_id=-1),
}


def stored_texts(folder):
    data, tokenizers = open_prepared(folder / "prepared"), load_spec(folder).tokenizers
    rows = torch.arange(len(data.source)).numpy()
    sides = tokenizers.source.decode(data.source.lists(rows)), tokenizers.target.decode(data.target.lists(rows))
    return list(zip(*sides, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", INITS)
def test_missing_characters_join_the_vocabulary_and_the_rest_stays(name, tmp_path, caplog):
    config = tuning(init := INITS[name](tmp_path), tmp_path)
    config.optim.lr = 1e-30  # so that the weights stay
    before, after = load_spec(init), load_spec(folder := nmt.fit(config))
    assert stored_texts(folder) == [*KNOWN, *POLISH] and "to the vocabulary of init" in caplog.text
    old, new = before.tokenizers.target, after.tokenizers.target
    assert replace(new.vocabulary, size=old.vocabulary.size) == old.vocabulary
    assert old.encode([target for _, target in KNOWN]) == new.encode([target for _, target in KNOWN])
    weights = model_weights(folder)
    for key, weight in read_tensors(init, before).items():
        torch.testing.assert_close(weights[key][: len(weight)], weight)
    added = weights["target_embedding.weight"][old.vocabulary.size :]
    assert len(added.unique(dim=0)) == len(added) == new.vocabulary.size - old.vocabulary.size > 10
    with nmt.Translator.load(folder, devices="cpu") as translator:
        assert translator.translate(["The dog."], target_prefix="gęślą", max_output_length=12)[0].startswith("gęślą")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "marian-separate", "own-bpe"])
def test_a_run_resumes_with_its_added_characters(name, tmp_path):
    init = INITS[name](tmp_path)
    whole = model_weights(nmt.fit(tuning(init, tmp_path, "whole", max_steps=4)))
    interrupted_fit(config := tuning(init, tmp_path, max_steps=4), after_updates=2)
    for path in (init, tmp_path / "out/prepared"):
        shutil.rmtree(path)
    torch.testing.assert_close(model_weights(nmt.fit(config)), whole, rtol=0, atol=0)


def test_a_run_that_began_on_unknown_tokens_resumes_on_them(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("nmt.data.prepare.extend_vocabulary", lambda tokenizers, *_: tokenizers)
        nmt.fit(tuning(checkpoint("t5"), tmp_path))
    folder = nmt.fit(tuning(checkpoint("t5"), tmp_path, max_steps=2))
    assert load_spec(folder).tokenizers.digest() == load_spec(checkpoint("t5")).tokenizers.digest()


def test_a_new_language_tag_becomes_a_piece_and_a_control_character_does_not(tmp_path):
    config = tuning(checkpoint("marian"), tmp_path, pairs=[("a \x85 b", "a \x85 b"), *KNOWN])
    config.data.train.tag = ">>pol<<"
    source = load_spec(nmt.fit(config)).tokenizers.source
    assert (
        source.id_to_token()[source.encode([">>pol<< a"])[0][0]] == ">>pol<<"
        and "\x85" not in source.id_to_token().values()
    )


def test_bytes_need_no_new_pieces(tmp_path):
    folder = nmt.fit(tuning(checkpoint("bart"), tmp_path, pairs=POLISH))
    assert load_spec(folder).tokenizers.digest() == load_spec(checkpoint("bart")).tokenizers.digest()


@pytest.mark.slow
def test_the_real_t5_small_learns_on_polish_and_czech_as_they_are_written(tmp_path):
    folder = nmt.fit(tuning(t5_small(), tmp_path, pairs=POLISH))
    assert stored_texts(folder) == POLISH
    shutil.rmtree(folder)  # a gigabyte
