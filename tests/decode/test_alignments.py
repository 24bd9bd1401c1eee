"""Word alignments: the engine's attention against transformers and the plain model, and the links against gold ones."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import multilingual
import numpy as np
import pytest
import torch
import transformers
from helpers import MODELS, UNSEEN, write_lines
from pretrained import checkpoint, pytestmark, t5_small  # noqa: F401
from scripted import Scripted

import nmt
from nmt.decode.alignment import attention
from nmt.decode.config import SearchConfig
from nmt.decode.processing.frontend import Frontend
from nmt.formats.model_folder import load_spec, save_model

SOURCES, TARGETS = (list(side) for side in zip(*UNSEEN[:12], strict=True))
GOLD = {"Mann": "man", "Frau": "woman", "Hund": "dog", "Wasser": "water", "Junge": "boy", "Schnee": "snow"}


@pytest.fixture(scope="module")
def t5():
    with nmt.Translator.load(t5_small(), devices="cpu", precision="fp32") as translator:
        yield translator


def words(source, target, links):
    return [(source[a:b], target[c:d]) for a, b, c, d in links]


def random_folder(trained, folder, config):
    spec = replace(load_spec(trained), config=config)
    save_model(folder, spec, spec.build())
    return folder


def engine_attention(translator, sources, targets, **options):
    frontend = Frontend(translator._spec, SearchConfig(**options))
    encoded = frontend.tokenizers.source.encode([frontend.prefix + source for source in sources])
    pairs = zip(encoded, frontend.tokenizers.target.encode(targets), strict=True)
    segments = [frontend.options(frontend.prefix).pair(*pair, search="alignment") for pair in pairs]
    return segments, [one.attention.weights for (one,) in translator._engine.submit(segments).result()]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "example"])
def test_a_batch_in_the_kernels_has_the_attention_of_the_plain_model(trained, tmp_path, monkeypatch, name):
    monkeypatch.setattr(attention, "shifted_layers", lambda *_: [0])
    translator = nmt.Translator.load(random_folder(trained, tmp_path, MODELS[name]), devices="cpu", precision="fp32")
    for source, target, found in zip(SOURCES, TARGETS, engine_attention(translator, SOURCES, TARGETS)[1], strict=True):
        np.testing.assert_allclose(found, translator.attention(source, target).cross[0].mean(0)[1:, :-1], atol=1e-4)


@pytest.mark.parametrize("name", ["t5", "bart", "marian", "nllb", "mbart", "mbart50"])
def test_an_import_has_the_attention_of_transformers_on_the_tokens_of_the_text(monkeypatch, name):
    monkeypatch.setattr(attention, "shifted_layers", lambda *_: [1])
    is_multilingual = name in multilingual.MAKERS
    folder = multilingual.resaved(name) if is_multilingual else checkpoint(name)
    options = multilingual.our_options(name, "en", "de") if is_multilingual else {"source_prefix": "The baker: "}
    translator = nmt.Translator.load(folder, devices="cpu", precision="fp32")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager").eval()
    frontend = Frontend(translator._spec, SearchConfig(**options))
    for segment, found in zip(*engine_attention(translator, SOURCES[:3], TARGETS[:3], **options), strict=True):
        source = frontend.tokenizers.source.vocabulary.with_eos(segment.source)
        bos = frontend.spec.tokenizers.target.vocabulary.decoder_prompt(segment.options.language)[0]
        with torch.no_grad():
            inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([[bos, *segment.target]])}
            weights = theirs(**inputs, output_attentions=True).cross_attentions[1][0].mean(0)
        end = source.index(frontend.tokenizers.source.vocabulary.eos)
        text = slice(end - len(segment.source) + segment.options.source_prefix_length, end)
        np.testing.assert_allclose(found, weights[1:, text], atol=1e-4)
    (best,), *_ = translator.search(SOURCES[:1], alignments=True, max_output_length=8, **options)
    assert all(source.strip() and target.strip() for source, target in words(best.source, best.text, best.alignments))


@pytest.mark.slow
def test_offsets_count_the_characters_of_the_line_as_it_is(t5):
    line = "  - The <b>tea\xadcher</b>\tsings.😀 THE DOG IS HERE. See www.a.org/x now."
    ((best,),) = t5.search([line], alignments=True, target_lang="de")
    (given,) = t5.score(
        [line],
        [target := "- Der  Lehrer singt.😀 DER <i>HUND</i> IST DA. Siehe www.a.org/x."],
        alignments=True,
        target_lang="de",
    )
    expected = {("tea\xadcher", "Lehrer"), ("sings", "singt")}
    assert expected | {("DOG", "HUND"), ("www.a.org/x", "www.a.org/x"), ("😀", "😀")} <= set(
        words(line, best.text, best.alignments)
    )
    assert expected <= set(words(line, target, given.alignments))


@pytest.fixture(scope="module")
def captions(real_data, tmp_path_factory):
    """A small model with no shifted layer, and pairs that it has not seen. One of the toy corpus need not align."""
    sides = [(real_data / f"multi30k/train.{side}").read_text().split("\n") for side in ("en", "de")]
    pairs, out = (
        [pair for pair in zip(*sides, strict=True) if 0 < len(pair[0]) < 45],
        tmp_path_factory.mktemp("captions"),
    )
    train, valid = nmt.CorpusConfig(pairs=pairs[400:]), nmt.CorpusConfig(pairs=pairs[:8])
    data = nmt.DataConfig(train=train, valid=valid, vocab_size=2000)
    model = nmt.TransformerConfig(encoder_layers=1, decoder_layers=2, width=64, feed_forward=128, dropout=0)
    nmt.fit(nmt.TrainConfig(data=data, model=model, out=str(out), train=nmt.LoopConfig(max_epochs=8)))
    return nmt.Translator.load(out), *zip(*pairs[:400], strict=True)


@pytest.mark.slow
def test_a_small_model_links_most_words_to_their_translations(captions):
    translator, sources, targets = captions
    links = (pair.alignments for pair in translator.score(sources, targets, alignments=True))
    linked = [pair for result in zip(sources, targets, links, strict=True) for pair in words(*result)]
    is_right = [GOLD[target] == source.lower() for source, target in linked if target in GOLD]
    assert sum(is_right) > 0.75 * len(is_right) > 50


@pytest.mark.slow
def test_a_small_models_own_word_gives_way_to_a_glossary_term(captions, real_data):
    translator, sources = captions[0], (real_data / "multi30k/train.en").read_text().split("\n")
    lines = [line for line in sources if len(line) < 45 and re.findall(r"\bbi[kc]\w*", line) == ["bike"]]
    lines = [
        line for line, output in zip(lines, translator.translate(lines), strict=True) if output.count("Fahrrad") == 1
    ]
    outputs = translator.translate(lines, glossary={"bike": "Velo"})
    assert len(lines) > 10 and all("Velo" in output for output in outputs)
    assert sum("Fahrrad" in output for output in outputs) <= len(lines) // 5  # training differs between processors


def test_nothing_is_aligned_unless_asked_for_and_asking_changes_no_result(translator, monkeypatch):
    aligned = [best for (best,) in translator.search(SOURCES, alignments=True)]
    monkeypatch.setattr(attention, "_cross_attention", None)
    plain = [best for (best,) in translator.search(SOURCES)]
    assert [replace(one, alignments=None) for one in aligned] == plain and all(one.alignments for one in aligned)


def test_an_ensemble_is_aligned_by_its_first_member(translator, trained, tmp_path):
    ensemble = nmt.Translator.load([trained, random_folder(trained, tmp_path, MODELS["lstm"])], precision="fp32")
    one, other = (
        [pair.alignments for pair in model.score(SOURCES, TARGETS, alignments=True)] for model in (ensemble, translator)
    )
    assert one == other


def test_a_model_with_its_own_attention_still_places_tags_and_terms(trained, tmp_path):
    translator = nmt.Translator.load(random_folder(trained, tmp_path, MODELS["example"]), allow_code=True)
    (output,) = translator.translate(["The <b>driver</b> won."], glossary={"driver": "Chauffeur"}, max_output_length=6)
    assert "<b>Chauffeur</b>" in output
    with pytest.raises(nmt.UserError, match=r"nmt\.CrossAttention"):
        translator.translate(["The driver won."], alignments=True)


def test_a_corrector_links_the_words_that_it_keeps_and_replaces(translator, trained):
    best = Scripted(trained)("he go  home", lambda _: "he goes home", task="correct", alignments=True)
    assert best.alignments == ((0, 2, 0, 2), (3, 5, 3, 7), (7, 11, 9, 13))
    (pair,) = translator.score(["He go to to <b>home</b>"], ["He goes to home"], task="correct", alignments=True)
    linked = words("He go to to <b>home</b>", "He goes to home", pair.alignments)
    assert linked[:2] == [("He", "He"), ("go", "goes")] and linked[-1] == ("home", "home")


def test_the_command_writes_them_as_json_lines(run, trained, tmp_path, translator):
    files = write_lines(tmp_path / "in", [*SOURCES, ""]), write_lines(tmp_path / "target", [*TARGETS, ""])
    options = [f"model={trained}", f"input={files[0]}", "precision=fp32", "alignments=true"]
    run("translate", *options, "format=jsonl", "output=found")
    run("translate", *options, "format=jsonl", "output=given", f"target={files[1]}")
    found, given = (map(json.loads, (tmp_path / name).read_text().splitlines()) for name in ("found", "given"))
    expected = [[*map(list, best.alignments)] for (best,) in translator.search([*SOURCES, ""], alignments=True)]
    assert [record["hypotheses"][0]["alignments"] for record in found] == expected
    expected = [
        [*map(list, one.alignments)] for one in translator.score([*SOURCES, ""], [*TARGETS, ""], alignments=True)
    ]
    assert [record["alignments"] for record in given] == expected
    with pytest.raises(nmt.UserError, match="must be text"):
        list(translator.score(["a"], [[5]], alignments=True))
    assert "format=jsonl" in run("translate", *options, fails=True)


@pytest.mark.slow
def test_the_probe_finds_t5s_first_layer_which_follows_a_verb_that_moves(t5):
    source, target = "I have seen the dog today.", "Heute habe ich den Hund gesehen."
    (pair,) = t5.score([source], [target], alignments=True, target_lang="de")
    expected = zip("today have I the dog seen .".split(), "Heute habe ich den Hund gesehen .".split(), strict=True)  # noqa: SIM905
    assert words(source, target, pair.alignments) == list(expected)


@pytest.mark.slow
def test_a_picture_has_a_cell_for_each_link_and_takes_text_as_text(tmp_path):
    source, target = r"a <b>$\frac$</b> dog", "Hund ein"
    figure = nmt.plot_alignments(source, target, [[0, 1, 5, 8], [17, 20, 0, 4], [5, 12, 0, 4]], tmp_path / "a.SVG")
    (axes,) = figure.axes
    labels = [[label.get_text() for label in axis.get_ticklabels()] for axis in (axes.xaxis, axes.yaxis)]
    assert labels == [["a", r"$\frac$", "dog"], ["Hund", "ein"]]
    assert [tuple(cell.get_center()) for cell in axes.patches] == [(0, 1), (2, 0), (1, 0)]
    assert ElementTree.parse(tmp_path / "a.SVG").getroot().tag.endswith("svg")
    for arguments, message in [
        ((None,), "alignments=True"),
        (([[0, 99, 0, 1]],), "do not fit"),
        (([], "a.x"), "format"),
    ]:
        with pytest.raises(nmt.UserError, match=message):
            nmt.plot_alignments(source, target, *arguments)
