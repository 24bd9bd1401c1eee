"""The languages of corpora, and train.freeze."""

import pytest
import torch
from helpers import PAIRS, events, interrupted_fit, model_weights, small_run
from multilingual import CODES, TEXTS, published
from pretrained import checkpoint, copy_of, edit_json, pytestmark  # noqa: F401

import nmt
from nmt.data.prepared import open_prepared
from nmt.formats.model_folder import load_spec, read_tensors
from nmt.train.updater import Updater
from tools.bench.quality.pretrained import load_theirs


def corpus(source, target, **options):
    return nmt.CorpusConfig(pairs=zip(TEXTS[source], TEXTS[target], strict=True), **options)


def tuning(init, out, steps=1, **options):
    config = nmt.TrainConfig(out=str(out), init=str(init), devices="cpu", precision="fp32", **options)
    config.data.train, config.data.valid, config.train.max_steps = corpus("en", "de"), corpus("en", "de"), steps
    return config


def stored(folder):
    data = open_prepared(folder / "prepared")
    return [
        [side.take(row).tokens.tolist() for row in torch.arange(len(side))[:, None].numpy()]
        for side in (data.source, data.target)
    ]


@pytest.mark.parametrize("name", CODES)
def test_corpora_get_the_tokens_and_the_loss_of_transformers(name, tmp_path):
    config = tuning(published(name), tmp_path, source_lang="eng", target_lang="de")
    config.data.mix["other"] = corpus("ru", "zh", source_lang="ru", target_lang="zh")
    config.data.valid_sets["other"] = corpus("hi", "ar", source_lang="hi", target_lang="ar")
    config.data.grow_vocab = False
    nmt.fit(config)
    (model, tokenizer), batches = load_theirs(published(name)), []
    for source, target in (("en", "de"), ("ru", "zh"), ("hi", "ar")):
        tokenizer.src_lang, tokenizer.tgt_lang = CODES[name][source], CODES[name][target]
        batches.append(tokenizer(TEXTS[source], text_target=TEXTS[target]))
    assert stored(tmp_path) == [batches[0][key] + batches[1][key] for key in ("input_ids", "labels")]
    pairs = [
        [torch.tensor([ids]) for ids in pair] for pair in zip(batches[2].input_ids, batches[2].labels, strict=True)
    ]
    total = sum(model(ids, labels=labels).loss.item() * labels.numel() for ids, labels in pairs)
    loss = total / sum(labels.numel() for _, labels in pairs)
    assert events(tmp_path, "valid")[0]["other/valid_loss"] == pytest.approx(loss, abs=1e-3)
    usage = load_spec(tmp_path).usage
    assert usage.source_lang is usage.target_lang is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nllb", "mbart"])
def test_a_model_learns_to_follow_its_target_language(name, tmp_path):
    config = tuning(published(name), tmp_path, 500, source_lang="en", target_lang="de")
    config.data.mix["ru"], config.optim.lr = corpus("en", "ru", target_lang="ru"), 0.02
    config.train.label_smoothing, config.train.valid_metric = 0, "loss"
    config.model = nmt.TransformerConfig(dropout=0)
    with nmt.Translator.load(nmt.fit(config), precision="fp32") as translator:
        for code in ("de", "ru"):
            assert translator.translate(TEXTS["en"][1:], target_lang=code) == TEXTS[code][1:]


def test_noise_and_copy_augmentation_keep_a_corpus_in_its_language(tmp_path, monkeypatch):
    config = tuning(published("mbart"), tmp_path, 4, source_lang="de", target_lang="de")
    config.data.train = nmt.CorpusConfig(pairs=[(one, one) for _, one in PAIRS[:200]], transforms=["noise"], tag="a")
    config.data.train.noise.rare, config.data.copy_augmentation, config.train.edit_weight = 0.5, 0.3, 2
    seen, update = set(), Updater.update

    def spy(updater, batches, *arguments):
        for batch in batches:  # the tokens after EOS, and the decoder's first
            for tokens in (batch.source[batch.source_mask], batch.labels):
                seen.update(tokens[1:][tokens[:-1] == 2].tolist(), batch.target[:, 0].tolist())
        return update(updater, batches, *arguments)

    monkeypatch.setattr(Updater, "update", spy)
    assert {dict(load_spec(nmt.fit(config)).tokenizers.source.vocabulary.languages)["de_DE"]} == seen


def test_one_direction_becomes_the_default_and_must_stay_on_resuming(tmp_path):
    config = tuning(published("nllb"), tmp_path, 4)
    config.data.train.source_lang, config.data.train.target_lang = "en", "de"
    interrupted_fit(config, 2)
    assert nmt.fit(config) == nmt.fit(config)
    with nmt.Translator.load(tmp_path) as translator:
        default, same, other = (
            list(translator.search(["A dog."], **one))
            for one in ({}, {"source_lang": "en", "target_lang": "de"}, {"target_lang": "fr"})
        )
    assert default == same != other
    config.data.train.target_lang, config.train.max_steps = "nl", 8
    with pytest.raises(nmt.UserError, match="target_lang was deu_Latn, and is now nld_Latn"):
        nmt.fit(config)


def test_several_target_languages_get_tags_and_one_does_not(short_corpus, tmp_path):
    config = small_run(short_corpus, tmp_path / "one", max_steps=1)
    config.target_lang = "deu"
    usage = load_spec(nmt.fit(config)).usage
    assert (usage.tags, usage.target_lang) == ((), "deu")
    config.out = str(tmp_path / "two")
    config.data.mix = {
        "back": nmt.CorpusConfig(pairs=[pair[::-1] for pair in PAIRS[:50]], target_lang="English"),
        "bt": corpus("en", "de", tag="<bt>"),
    }
    usage = load_spec(nmt.fit(config)).usage
    assert (usage.tags, usage.target_lang) == (("<2de> ", "<2de> <bt> ", "<2en> "), None) and nmt.fit(config)
    with nmt.Translator.load(config.out) as translator:
        for code, tag in (("ger", "<2de> "), ("en", "<2en> ")):
            assert [*translator.search(["A dog."], target_lang=code)] == [
                *translator.search(["A dog."], source_prefix=tag)
            ]


@pytest.mark.parametrize(
    ("name", "languages", "tag"),
    [
        ("t5", ("en", "de"), "translate English to German: "),
        ("t5", ("deu", "pt-BR"), "translate German to Brazilian Portuguese: "),
        ("marian", (None, "deu"), ">>de<< "),
        ("marian", (None, "pol"), ">>pl<< "),
        ("madlad", ("en", "zho_Hant"), "<2zh_Hant> "),
    ],
)
def test_fine_tuning_takes_the_tag_of_init_or_makes_one_like_it(name, languages, tag, tmp_path):
    init = published(name) if name == "madlad" else copy_of(name, tmp_path)
    edit_json(
        init / "config.json", task_specific_params={"a": {"prefix": "translate English to German: "}}
    ) if name == "t5" else None
    config = tuning(init, tmp_path / "run", source_lang=languages[0], target_lang=languages[1])
    spec = load_spec(nmt.fit(config))
    assert spec.usage.tags == (tag,) and nmt.fit(config)
    assert stored(tmp_path / "run")[0][0][:-1] == spec.tokenizers.source.encode([tag + TEXTS["en"][0]])[0]
    with nmt.Translator.load(config.out) as translator:
        assert [*translator.search(["A dog."], target_lang=languages[1])] == [*translator.search(["A dog."])]


def decoded_sources(folder):
    data = open_prepared(folder / "prepared")
    names = data.tokenizers.source.id_to_token()
    return ["".join(map(names.get, ids[:-1])).replace("▁", " ").strip() for ids in stored(folder)[0]]


def test_run_yaml_repeats_a_run_in_another_language(run, save, tmp_path):
    save("a dog\ta dog\n" * 3, "a.tsv")
    options = "data.train.path=a.tsv", "data.valid.path=a.tsv", "train.max_steps=1"
    run("train", f"init={published('nllb')}", "source_lang=en", "target_lang=de", "out=one", *options)
    run("train", "--config-dir", "one", "--config-name", "run", "target_lang=ru", "out=two")
    assert [load_spec(tmp_path / out).usage.target_lang for out in ("one", "two")] == ["deu_Latn", "rus_Cyrl"]


def test_a_corpus_tag_follows_the_language_tag(tmp_path):
    config = tuning(published("madlad"), tmp_path, target_lang="de")
    config.data.train.tag, config.data.mix["b"] = "a", corpus("en", "de", tag="b")
    config.data.mix["ru"] = corpus("en", "ru", tag="a", target_lang="ru")
    config.data.valid = corpus("en", "de", tag="b")
    assert load_spec(nmt.fit(config)).usage.tags == ("<2de> a ", "<2de> b ", "<2ru> a ") and nmt.fit(config)
    with nmt.Translator.load(tmp_path) as translator:
        for options, prefix in (
            ({"target_lang": "de", "source_prefix": "b "}, "<2de> b "),
            ({"target_lang": "ru"}, "<2ru> a "),
        ):
            assert [*translator.search(["A dog."], **options)] == [*translator.search(["A dog."], source_prefix=prefix)]
        with pytest.raises(nmt.UserError, match='source_prefix too; give one of "a ", "b "'):
            translator.translate(["A dog."], target_lang="de")


def test_lines_with_a_language_tag_get_no_second_one_and_the_language_is_inherited(tmp_path):
    config = tuning(published("madlad"), tmp_path / "one", target_lang="de")
    config.data.train = [("<2de> A dog", "Hund"), ("<2ru> A dog", "Собака"), ("the grass", "Gras")]
    assert decoded_sources(nmt.fit(config)) == ["<2de> A dog", "<2ru> A dog", "<2de> the grass"] and nmt.fit(config)
    child = tuning(config.out, tmp_path / "two")
    assert decoded_sources(nmt.fit(child))[1] == f"<2de> {TEXTS['en'][1]}" and nmt.fit(child)


def test_a_validation_set_has_its_language_beside_a_typed_tag(tmp_path):
    config = tuning(published("madlad"), tmp_path)
    config.data.train.tag = "<2de>"
    config.data.valid_sets = {
        "a": corpus("en", "ru", target_lang="ru"),
        "b": corpus("en", "ru", tag="<2ru>"),
        "c": corpus("en", "ru"),
    }
    first = events(nmt.fit(config), "valid")[0]
    assert first["a/valid_loss"] == first["b/valid_loss"] != first["c/valid_loss"]


def test_t5_mixes_directions_and_tasks_and_resumes(tmp_path):
    edit_json(
        (init := copy_of("t5", tmp_path)) / "config.json",
        task_specific_params={"a": {"prefix": "translate English to German: "}},
    )
    config = tuning(init, tmp_path / "run", target_lang="de")
    config.data.mix = {"ru": corpus("ru", "de", source_lang="ru"), "short": corpus("en", "en", tag="summarize:")}
    expected = ("summarize: ", "translate English to German: ", "translate Russian to German: ")
    assert load_spec(nmt.fit(config)).usage.tags == expected and nmt.fit(config)
    with nmt.Translator.load(config.out) as translator, pytest.raises(nmt.UserError, match="give source_lang too"):
        translator.translate(["A dog."], target_lang="de")


def test_an_ensemble_of_two_directions_has_no_default(tmp_path):
    folders = [
        nmt.fit(tuning(published("nllb"), tmp_path / code, source_lang="en", target_lang=code)) for code in ("de", "ru")
    ]
    with nmt.Translator.load(folders) as translator, pytest.raises(nmt.UserError, match="give target_lang"):
        translator.translate(["A dog."])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("nllb", "source_lang=en", "give data.train.target_lang, or target_lang"),
        (
            "nllb",
            "source_lang=en data.train.target_lang=dee",
            "no data.train.target_lang=dee; the nearest of its 202 are deu_Latn",
        ),
        ("mt5", "data.train.target_lang=de data.mix.b.path=b.tsv", "data.mix.b needs its language"),
        (
            "mt5",
            "data.train.target_lang=de data.mix.b.path=b.tsv data.mix.b.target_lang=fr data.valid.path=b.tsv",
            "data.valid needs",
        ),
        ("mt5", "target_lang=dx", "target_lang=dx is no known language"),
        ("madlad", "data.train.tag=<2ru> data.train.target_lang=de", "disagree"),
        ("madlad", "data.train.tag=<2de> target_lang=ru", "target_lang=ru has no effect"),
        ("madlad", "data.valid.target_lang=de", "data.valid.target_lang needs files"),
    ],
)
def test_a_missing_or_unknown_language_is_one_line(name, options, expected, run):
    assert expected in run(
        "train", f"init={published(name)}", "out=run", "data.train.path=a.tsv", *options.split(), fails=True
    )


@pytest.mark.parametrize(
    ("name", "parts", "frozen"),
    [
        ("bart", ["embeddings"], ("target_embedding", "head.bias")),
        ("bart", ["encoder"], ("encoder", "source_")),
        ("flan", ["encoder", "embeddings"], ("encoder", "target_embedding", "head")),
        ("marian-separate", ["encoder"], ("encoder", "source_embedding")),
    ],
)
def test_frozen_parts_stay_as_they_were_and_the_rest_trains(name, parts, frozen, tmp_path):
    config = tuning(init := checkpoint(name), tmp_path, 3)
    config.train.freeze, config.train.valid_init, config.data.grow_vocab, config.optim.lr = parts, False, False, 0.01
    interrupted_fit(config, 2)
    before, after = read_tensors(init, load_spec(init)), model_weights(nmt.fit(config))
    assert {key for key in before if before[key].equal(after[key])} == {key for key in before if key.startswith(frozen)}
    config.train.freeze, config.train.max_steps = None, 5
    with pytest.raises(nmt.UserError, match=r"train\.freeze was"):
        nmt.fit(config)


def test_freezing_needs_init(run):
    assert "give init" in run("train", "out=run", "data.train.path=a.tsv", "train.freeze=encoder", fails=True)
