"""source_lang and target_lang in every kind of search, and within one batch."""

import multilingual
import pytest
import torch
from multilingual import CODES, TEXTS, published, their_inputs
from pretrained import checkpoint, copy_of, edit_json, pytestmark  # noqa: F401

import nmt
from nmt.decode.engine.pools import SteppingPool
from tools.bench.quality.pretrained import load_theirs

DIRECTIONS = [("en", "de"), ("ru", "zh"), ("en", "hi"), ("ar", "en")]
SHORT = {"max_output_length": 8}


@pytest.fixture(scope="module", params=["nllb", "mbart"])
def model(request):
    with nmt.Translator.load(published(request.param), devices="cpu", precision="fp32") as translator:
        yield request.param, translator, load_theirs(published(request.param))


@torch.no_grad()
def their_score(name, theirs, line, source, target, tokens):
    """The mean log-probability of the tokens and EOS, where a forced language token counts as certain."""
    model, tokenizer = theirs
    inputs = their_inputs(name, tokenizer, [line], source, target)
    start, forced = inputs.pop("decoder_start_token_id", 2), inputs.pop("forced_bos_token_id", None)
    assert forced is None or tokens[0] == forced
    log_probs = model(**inputs, decoder_input_ids=torch.tensor([[start, *tokens]])).logits[0].log_softmax(1)
    return float(log_probs[range(len(tokens) + 1), [*tokens, 2]][forced is not None :].sum() / (len(tokens) + 1))


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 3, "nbest": 3},
        {"sample": True, "nbest": 2},
        {"sample": True, "top_k": 4},
        {"beam": 2, "no_repeat_ngram_size": 2},
        {"beam": 2, "target_prefix": "Hund"},
        {"beam": 2, "glossary": {"dog": "Gras", "Собака": "Hund", "كلب": "old"}},
        {"draft": "source"},
    ],
)
def test_each_search_scores_its_outputs_in_the_given_languages(options, model):
    name, translator, theirs = model
    for source, target in DIRECTIONS:
        line, languages = TEXTS[source][1], {"source_lang": source, "target_lang": target, "raw": True}
        (hypotheses,) = translator.search([line], **languages, **SHORT, **options)
        expected = [their_score(name, theirs, line, source, target, one.tokens) for one in hypotheses]
        assert [one.score for one in hypotheses] == pytest.approx(expected, abs=1e-4)
        scored = translator.score([line] * len(hypotheses), [one.tokens for one in hypotheses], **languages)
        assert [one.score for one in scored] == pytest.approx(expected, abs=1e-4)


def test_given_text_is_scored_in_its_language(model):
    name, translator, theirs = model
    (scored,) = translator.score(TEXTS["en"][:1], TEXTS["hi"][:1], source_lang="en", target_lang="hi")
    assert scored.score == pytest.approx(their_score(name, theirs, TEXTS["en"][0], "en", "hi", scored.tokens), abs=1e-4)
    assert translator.tokenizer.decode(scored.tokens) == TEXTS["hi"][0]


def test_logits_processors_and_backtracking_see_the_right_start(model):
    name, translator, (_, tokenizer) = model
    seen, options = set(), {"source_lang": "en", "target_lang": "ru", "beam": 1, "raw": True, **SHORT}
    ((free,),) = translator.search(
        TEXTS["en"][:1],
        logits_processors=[lambda ids, scores: seen.add(tuple(ids[0, :2].tolist())) or scores],
        **options,
    )
    assert tokenizer.convert_tokens_to_ids(CODES[name]["ru"]) in max(seen, key=len)
    ((other,),) = translator.search(TEXTS["en"][:1], suppress_words=[free.text.split()[0]], **options)
    assert other.tokens != free.tokens
    assert other.score == pytest.approx(their_score(name, model[2], TEXTS["en"][0], "en", "ru", other.tokens), abs=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
def test_requests_of_one_batch_have_their_own_languages(beam, model, monkeypatch):
    _, translator, _ = model
    requests = [(line, {"source_lang": one, "target_lang": other}) for one, other in DIRECTIONS for line in TEXTS[one]]
    options = {"beam": beam, "min_output_length": 30, "max_output_length": 30}
    alone = [translator.translate([line], **languages, **options)[0] for line, languages in requests]
    step, most = SteppingPool.step, []
    monkeypatch.setattr(
        SteppingPool,
        "step",
        lambda pool: most.append(len({item.segment.options.language for item in pool.running.values()})) or step(pool),
    )
    futures = [translator.submit(line, **languages, **options) for line, languages in requests * 3]
    assert [future.result()[0].text for future in futures] == alone * 3 and max(most) > 1


def test_the_tokenizer_and_attention_take_languages(model):
    name, translator, (_, tokenizer) = model
    tokenizer.src_lang = CODES[name]["ru"]
    assert translator.tokenizer.encode(TEXTS["ru"][1], add_eos=True, lang="ru") == tokenizer.encode(TEXTS["ru"][1])
    weights = translator.attention(TEXTS["ru"][1], TEXTS["de"][1], source_lang="ru", target_lang="de")
    assert list(weights.source) == tokenizer.convert_ids_to_tokens(tokenizer.encode(TEXTS["ru"][1]))


def test_any_spelling_of_a_language_gives_the_same(model):
    _, translator, _ = model
    spellings = ["de", "deu", "ger", "DE", "de-AT", "German", "deu_Latn", "de_DE", "__de__", ">>deu<<"]
    found = {
        translator.submit("A dog.", source_lang="en", target_lang=one, **SHORT).result()[0].tokens for one in spellings
    }
    assert len(found) == 1


def test_the_source_language_splits_sentences(model):
    _, translator, _ = model
    line, options = "Das ist z. B. Gold.", {"target_lang": "en", "beam": 1, **SHORT}
    (german,), (french,) = (next(translator.search([line], source_lang=one, **options)) for one in ("deu", "fra"))
    assert german.tokens.count(2) == 0 < french.tokens.count(2)


@pytest.mark.slow
def test_workers_in_processes_take_languages(model):
    name, translator, _ = model
    options = {"source_lang": "ru", "target_lang": "zh", **SHORT}
    with nmt.Translator.load(published(name), devices=["cpu", "cpu"], precision="fp32") as workers:
        assert workers.translate(TEXTS["ru"], **options) == translator.translate(TEXTS["ru"], **options)


def t5_with_tasks(tmp_path):
    tasks = {
        f"translation_en_to_{code}": {"prefix": f"translate English to {name}: "}
        for code, name in (("de", "German"), ("fr", "French"))
    }
    edit_json((folder := copy_of("t5", tmp_path)) / "config.json", task_specific_params=tasks)
    return folder


@pytest.mark.parametrize(
    ("folder", "languages", "prefix"),
    [
        (t5_with_tasks, {"target_lang": "fra"}, "translate English to French: "),
        (
            t5_with_tasks,
            {"source_lang": "eng", "target_lang": "de", "source_prefix": "a "},
            "translate English to German: a ",
        ),
        (lambda _: checkpoint("marian"), {"target_lang": "deu"}, ">>de<< "),
        (lambda _: published("madlad"), {"source_lang": "en", "target_lang": "zh-TW"}, "<2zh_Hant> "),
        (lambda _: published("madlad"), {"target_lang": "zho", "source_prefix": "<2zh> "}, "<2zh> "),
    ],
)
@pytest.mark.parametrize("raw", [False, True])
def test_a_language_becomes_the_models_tag(folder, languages, prefix, raw, tmp_path):
    with nmt.Translator.load(folder(tmp_path), devices="cpu", precision="fp32") as translator:
        found, expected = (
            list(translator.search(TEXTS["en"], raw=raw, **SHORT, **one))
            for one in (languages, {"source_prefix": prefix})
        )
    assert found == expected


def test_a_lines_own_language_tag_wins_and_none_is_doubled(tmp_path):
    for folder, line in (
        (published("madlad"), "<2ru> A dog."),
        (t5_with_tasks(tmp_path), "translate English to German: A dog."),
    ):
        with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
            assert [*translator.search([line], target_lang="de", **SHORT)] == [*translator.search([line], **SHORT)]


def test_the_english_that_transformers_saves_is_no_default():
    with (
        nmt.Translator.load(multilingual.resaved("nllb")) as translator,
        pytest.raises(nmt.UserError, match="give source_lang"),
    ):
        translator.translate(TEXTS["ru"], target_lang="de")


def test_a_model_for_one_language_takes_only_that(tmp_path):
    edit_json((folder := copy_of("marian", tmp_path)) / "tokenizer_config.json", target_lang="de")
    (folder / "vocab.json").write_text((folder / "vocab.json").read_text().replace(">>de<<", "other"))
    with nmt.Translator.load(folder, devices="cpu") as translator:
        assert translator.translate(["A dog."], target_lang="deu") == translator.translate(["A dog."])
        with pytest.raises(nmt.UserError, match="translates only into de, not target_lang=fr"):
            translator.translate(["A dog."], target_lang="fr")


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("nllb", "source_lang=en", "has 202 languages; give target_lang"),
        ("m2m", "target_lang=de", "has 100 languages; give source_lang"),
        ("nllb", "source_lang=en target_lang=deu_Latm", "the nearest of its 202 are deu_Latn (German), "),
        ("m2m", "source_lang=ge target_lang=fr", "no source_lang=ge; the nearest of its 100 are de (German), "),
        ("mbart", "source_lang=en target_lang=Portugese", "the nearest are pt (Portuguese), "),
        ("m2m", "source_lang=en target_lang=cn", "the nearest of its 100 are zh (Chinese)"),
        ("madlad", "", "give target_lang, such as ar"),
        ("madlad", "target_lang=fr", "no target_lang=fr; the nearest of its 7 are ar (Arabic)"),
        ("madlad", "target_lang=de source_prefix=<2ru>", "disagree"),
        ("mt5", "target_lang=de", "does not say which languages"),
        ("t5", "source_lang=de target_lang=en", "no source_lang=de; it has en (English)"),
        ("t5", "target_lang=no", "no target_lang=no; it has de (German), fr (French)"),
    ],
)
def test_a_missing_or_unknown_language_is_one_line(name, options, expected, run, save, tmp_path):
    folder = multilingual.published(name) if name != "t5" else t5_with_tasks(tmp_path)
    assert expected in run("translate", f"model={folder}", f"input={save('A dog.')}", *options.split(), fails=True)
