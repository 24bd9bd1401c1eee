"""Corpora whose sources start with a tag."""

import io
from dataclasses import replace

import numpy as np
import pytest
import yaml
from helpers import CPU, PAIRS, events, small_run, write_lines
from sentencepiece import SentencePieceTrainer

import nmt
from nmt.data.prepare import prepare
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.lines import translate_window
from nmt.formats.checkpoints import CheckpointManager
from nmt.formats.model_folder import ModelSpec
from nmt.parallel.ranks import Ranks
from nmt.train.loader import data_loader

ODD_TAG = """<2 "李", a=${b}#'>"""


def table(path, pairs, **options):
    return nmt.CorpusConfig(path=write_lines(path, ["\t".join(pair) for pair in pairs]), **options)


@pytest.fixture
def config(corpus, tmp_path):
    config = small_run(corpus, tmp_path / "run", max_steps=1)
    config.data.train, config.data.valid = table(tmp_path / "train", PAIRS[:60], tag="<2de>"), nmt.CorpusConfig()
    config.data.vocab_size, config.data.batch_tokens = 420, 600
    return config


@pytest.fixture(params=["trained", "given"])
def tokenizers(request, tmp_path):
    """The given one cannot spell a tag."""
    if request.param == "trained":
        return None
    model, lines = io.BytesIO(), (text for pair in PAIRS[:200] for text in pair)
    SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=100, minloglevel=2)
    (tmp_path / "own.model").write_bytes(model.getvalue())
    return Tokenizers.from_files(tmp_path / "own.model", tmp_path / "own.model")


def load_data(config, folder, tokenizers=None):
    """The first epoch's sources as ids, and the data."""
    with data_loader(config, prepare(config.data, folder, tokenizers), Ranks(CPU)) as (batches, data):
        return batches.pairs.source.lists(np.arange(len(batches.pairs))), data


@pytest.mark.parametrize("joint", [True, False])
def test_training_and_source_prefix_give_the_same_tokens(config, tmp_path, tokenizers, joint):
    config.data.joint_vocab = joint
    config.data.mix = {
        "odd": table(tmp_path / "odd", PAIRS[60:70], tag=ODD_TAG),
        "no": table(tmp_path / "no", PAIRS[70:80]),
    }
    sources, data = load_data(config, tmp_path / "data", tokenizers)
    spec, fed = EnsembleSpec([ModelSpec(config.model, data.tokenizers, 256, False)]), []
    for prefix, pairs in {"<2de> ": PAIRS[:60], f"{ODD_TAG} ": PAIRS[60:70], "": PAIRS[70:80]}.items():
        lines = [source for source, target in pairs if (source, target) not in data.valid]
        frontend = Frontend(spec, SearchConfig(source_prefix=prefix))
        fed += [segment.source for segment in next(translate_window(frontend, [(line,) for line in lines]))]
        assert tokenizers or frontend.options(prefix).source_prefix_length == bool(prefix)
    assert sorted(sources) == sorted(fed) and len(data.valid) == 3 and len(fed) == 77


def test_noise_and_sampling_do_what_they_do_without_the_tag(config, tmp_path, tokenizers):
    config.data.train.transforms = ["from_target", "noise", "sample_subwords"]
    config.data.train.noise.rare = config.data.train.sampling = 0.5
    tagged, data = load_data(config, tmp_path / "tagged", tokenizers)
    config.data.train.tag = None
    plain, plain_data = load_data(config, tmp_path / "plain", data.tokenizers)
    (tag,) = data.tokenizers.source.encode(["<2de>"])
    assert tagged == [tag + ids for ids in plain]
    assert data.valid == plain_data.valid


def test_a_changed_tag_rebuilds_prepared_data(config, tmp_path):
    for config.data.train.tag in ("<a>", "<b>", None):
        sources, data = load_data(config, tmp_path / "data")
        texts = {text.removeprefix(f"{config.data.train.tag} ") for text in data.tokenizers.source.decode(sources)}
        assert texts < {source for source, _ in PAIRS[:60]}


def test_a_changed_tag_rejects_a_resume_even_of_a_run_from_before_tags(config, tmp_path, monkeypatch):
    config.data.mix = {"bt": table(tmp_path / "bt", PAIRS[60:70])}
    nmt.fit(config)
    config.data.train.tag = "<2fr>"
    with pytest.raises(nmt.UserError, match=r"data\.train\.tag was <2de>, and is now <2fr>"):
        nmt.fit(config)
    saved = CheckpointManager(tmp_path / "run/checkpoints").read()
    settings = saved.identity["settings"]
    saved.identity["settings"] = {key: value for key, value in settings.items() if not key.endswith(".tag")}
    monkeypatch.setattr(CheckpointManager, "read", lambda *_: saved)
    config.data.train.tag, config.data.mix["bt"].tag = None, "<bt>"
    with pytest.raises(nmt.UserError, match=r"run: data\.mix\.bt\.tag was unset, and is now <bt>; undo"):
        nmt.fit(config)


@pytest.mark.parametrize("tag", ["<2de>", ">>deu<<", "007", "[a,b]", """李, "a=b" #'"""])
def test_tags_are_taken_as_typed(run, tag):
    data = yaml.safe_load(run("train", f"data.train.tag={tag}", f"data.mix.bt.tag={tag}", "--cfg", "job"))["data"]
    assert data["train"]["tag"] == data["mix"]["bt"]["tag"] == tag


@pytest.mark.parametrize(
    ("corpus_key", "tag", "message"),
    [("train", "a\nb", "cannot hold"), ("train", "▁a", "cannot hold"), ("train", 2, "text"), ("valid", "a", "files")],
)
def test_a_tag_that_makes_no_sense_is_rejected(config, corpus_key, tag, message):
    getattr(config.data, corpus_key).tag = tag
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(config)


def test_the_tag_steers_the_output(config, tmp_path):
    """The same sources go into two languages, so only the tag can tell which is wanted."""
    rows = [row.split() for row in ("one eins un", "two zwei deux", "three drei trois", "four vier quatre")] * 25
    config.data.train = table(tmp_path / "train", rows, columns=[1, 2], tag="<2de>")
    config.data.mix = {"fr": replace(config.data.train, columns=[1, 3], tag="<2fr>")}
    config.data.valid = table(tmp_path / "valid", rows[:4], columns=[1, 3], tag="<2fr>")
    config.model = config.model.replace(width=32, dropout=0, attention_dropout=0, activation_dropout=0)
    config.data.batch_tokens, config.train.max_steps, config.optim.lr = 200, 70, 0.02
    folder, (english, german, french) = nmt.fit(config), map(list, zip(*rows[:4], strict=True))
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
        assert translator.translate(english, source_prefix="<2de> ") == german
        assert translator.translate(english, source_prefix="<2fr> ") == french
    last = events(folder, "valid")[-1]  # validation has a tag of its own, which is no part of its text
    assert last["valid_loss"] < 0.5
    assert all((one["output"], one["source"] in english) == (one["reference"], True) for one in last["samples"])


def test_validation_gets_the_tag_that_every_corpus_has(config, tmp_path):
    config.data.train.tag, config.train.max_steps, results = "<2de>", 1, []
    for name, tag, typed in [("given", "<2de>", ""), ("unset", None, ""), ("typed", None, "<2de> ")]:
        config.data.valid = table(tmp_path / f"{name}.tsv", [(f"{typed}The baker paid.", "Er hat bezahlt.")], tag=tag)
        results.append(events(nmt.fit(replace(config, out=str(tmp_path / name))), "valid")[0]["valid_loss"])
    assert results[0] == results[1] == results[2]
