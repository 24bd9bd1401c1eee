"""What a model folder records about its input: the language, whether to split sentences, and the source tags."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import PAIRS, small_run, without_checksums, write_lines
from pretrained import checkpoint, copy_of, edit_json, pytestmark, t5_small  # noqa: F401
from safetensors.torch import load_file, save_file

import nmt
from nmt.decode.ensemble import EnsembleSpec
from nmt.formats.model_folder import load_spec
from nmt.formats.usage import Usage

SENTENCES = [(source, target) for source, target in PAIRS if source.count(".") == 1][:90]
PARAGRAPHS = [tuple(map(" ".join, zip(*SENTENCES[start : start + 3], strict=True))) for start in range(0, 90, 3)]
GERMAN, SUMMARY = "translate English to German: ", "summarize: "
TASKS = {"summarization": {"prefix": SUMMARY, "min_length": 30}, "translation_en_to_de": {"prefix": GERMAN}}


@pytest.fixture
def train(tmp_path):
    """Train on corpora, each given as its pairs and its options, and return the model's usage."""

    def train(*corpora, out="out", steps=1, **options):
        first, *others = (
            nmt.CorpusConfig(path=write_lines(tmp_path / f"{index}.tsv", map("\t".join, pairs)), **corpus_options)
            for index, (pairs, corpus_options) in enumerate(corpora)
        )
        config = small_run(tmp_path, tmp_path / out, max_steps=steps, valid_metric="loss", valid_samples=0)
        config.data = nmt.DataConfig(train=first, mix={f"c{n}": one for n, one in enumerate(others)}, vocab_size=400)
        model = "transformer_small" if "init" in options else config.model
        return load_spec(nmt.fit(replace(config, model=model, **options))).usage

    return train


@pytest.mark.slow
def test_the_source_language_survives_resuming_and_fine_tuning(train, tmp_path):
    assert train((SENTENCES, {}), source_lang="de") == Usage(source_lang="de", tokenized=False)
    assert train((SENTENCES, {}), steps=9).source_lang == "de"
    assert train((SENTENCES, {}), out="same", init=str(tmp_path / "out")).source_lang == "de"
    assert train((SENTENCES, {}), out="other", init=str(tmp_path / "out"), source_lang="fr").source_lang == "fr"


@pytest.mark.parametrize(
    ("corpora", "splits", "summarises"),
    [
        ([(SENTENCES + PARAGRAPHS, {})], True, False),
        ([(PARAGRAPHS + SENTENCES[:9], {})], False, False),
        ([(SENTENCES, {}), (PARAGRAPHS, {"weight": 6})], False, False),
        ([(SENTENCES, {"tag": "Translate this."})], True, False),
        ([([(source, "Kurz.") for source, _ in PARAGRAPHS], {})], False, True),
    ],
)
def test_a_model_gets_whole_lines_if_most_of_its_sources_had_several_sentences(train, corpora, splits, summarises):
    usage = train(*corpora)
    assert (usage.split_sentences, usage.summarises) == (splits, summarises)


@pytest.mark.parametrize(
    ("corpora", "tags"),
    [
        ([{}], ()),
        ([{"tag": "<2de>"}], ("<2de> ",)),
        ([{}, {"tag": "<bt>"}], ("", "<bt> ")),
        ([{"tag": "<2zh>"}, {"tag": "<2de>"}, {"weight": 0}], ("<2de> ", "<2zh> ")),
    ],
)
def test_the_tags_are_those_that_were_trained_on(train, corpora, tags):
    assert train(*((SENTENCES, options) for options in corpora)).tags == tags


def test_language_tags_in_the_text_count_too(train):
    tagged = [(f"{'<2zh>' if row else '>>nld<<'} {source}", target) for row, (source, target) in enumerate(SENTENCES)]
    assert train((tagged, {}), (SENTENCES, {"tag": "<2de>"})).tags == ("<2de> ", "<2zh> ", ">>nld<< ")
    assert train((SENTENCES + tagged[1:], {}), out="some").tags == ("", "<2zh> ")


def test_an_older_folder_is_split_and_needs_no_tag(trained_copy):
    manifest = json.loads((path := without_checksums(trained_copy / "config.json")).read_bytes())
    path.write_text(json.dumps({k: v for k, v in manifest.items() if k not in vars(Usage())} | {"format_version": 4}))
    assert load_spec(trained_copy).usage == Usage(source_lang=None, split_sentences=True, tags=())


@pytest.mark.parametrize("change", [{"tags": "<2de>"}, {"tags": [1]}, {"split_sentences": "no"}, {"source_lang": 1}])
def test_a_wrong_value_is_named(trained_copy, change):
    edit_json(without_checksums(trained_copy / "config.json"), **change)
    with pytest.raises(nmt.UserError, match=f"config.json is damaged.*{min(change)}"):
        load_spec(trained_copy)


def t5_with_tasks(parent, is_original):
    edit_json((folder := copy_of("t5", parent)) / "config.json", task_specific_params=TASKS)
    if is_original:
        weights = load_file(path := folder / "model.safetensors")
        save_file({name: weight.to(torch.bfloat16).float() for name, weight in weights.items()}, path)
    return folder


def test_only_the_original_t5_needs_a_prefix(tmp_path):
    original, tuned = (t5_with_tasks(tmp_path / str(one), one) for one in (True, False))
    assert load_spec(original).usage == Usage(source_lang="en", tags=(SUMMARY, GERMAN))
    assert load_spec(tuned).usage == Usage(inherited_tags=(SUMMARY, GERMAN))


def test_the_real_t5_small_needs_a_prefix():
    usage = load_spec(t5_small()).usage
    assert GERMAN in usage.tags and "" not in usage.tags and usage.split_sentences and usage.source_lang == "en"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "options", "tags", "inherited"),
    [
        ("", {}, (), (SUMMARY, GERMAN)),
        ("", {"tag": "fix:"}, ("fix: ",), (SUMMARY, GERMAN)),
        ("", {"tag": GERMAN}, (GERMAN,), (SUMMARY,)),
        (GERMAN, {}, (GERMAN,), (SUMMARY,)),
    ],
)
def test_fine_tuning_needs_its_own_tags_and_allows_its_parents(train, tmp_path, prefix, options, tags, inherited):
    corpus, init = ([(prefix + source, target) for source, target in SENTENCES], options), t5_with_tasks(tmp_path, True)
    for steps in (1, 3):
        assert train(corpus, init=str(init), steps=steps) == Usage(
            source_lang="en", tags=tags, inherited_tags=inherited, tokenized=False
        )


def test_marian_has_its_language_and_its_tags(tmp_path):
    folder = copy_of("marian", tmp_path)
    assert load_spec(folder).usage == Usage(tags=("", ">>de<< "))
    ids = json.loads((path := folder / "vocab.json").read_bytes())
    ids[">>nl<<"] = ids.pop("ä")
    path.write_text(json.dumps(ids))
    for stored, language in (("en", "en"), ("mul", None), ("de+nl", None)):
        edit_json(folder / "tokenizer_config.json", source_lang=stored)
        assert load_spec(folder).usage == Usage(source_lang=language, tags=(">>de<< ", ">>nl<< "))


@pytest.mark.parametrize(
    ("file", "options"),
    [("generation_config.json", {"min_length": 11}), ("config.json", {"task_specific_params": {"summarization": {}}})],
)
def test_a_summarizer_gets_whole_lines(tmp_path, file, options):
    folder = copy_of("bart", tmp_path)
    assert load_spec(folder).usage == Usage()
    edit_json(folder / file, **options)
    assert load_spec(folder).usage == Usage(split_sentences=False, summarises=True)


def test_an_ensemble_needs_a_tag_that_suits_every_member():
    def usage(*usages):
        return EnsembleSpec([replace(load_spec(checkpoint("t5")), usage=one) for one in usages]).usage

    both, whole = Usage(tags=("a ", "b "), source_lang="en"), Usage(split_sentences=False)
    assert usage(whole, both) == both and not usage(whole, whole).split_sentences
    assert usage(both, Usage(tags=("", "b "))).tags == ("b ",)
    with pytest.raises(nmt.UserError, match="tag in common"):
        usage(both, Usage(tags=("c ",)))
