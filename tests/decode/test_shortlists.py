"""Shortlists. The oracle is an uncached model in plain PyTorch, whose softmax is masked by hand."""

import logging
import random
from collections import Counter
from dataclasses import replace
from itertools import chain

import multilingual
import numpy as np
import pretrained
import pytest
import torch
from engines import assert_same, segments_for
from engines import run as decode
from helpers import MODELS, PAIRS, UNSEEN, assert_alike, build, random_ids, small_run, uncached_log_probs, write_lines

import nmt
from nmt.decode.config import SearchConfig
from nmt.decode.request import RequestOptions
from nmt.decode.shortlist import learning
from nmt.decode.shortlist.selection import TokenSelector
from nmt.formats.model_folder import load_spec, save_model
from nmt.formats.shortlist import Shortlist, vocabulary_digest
from nmt.io.tensors import load_tensors, write_tensors
from nmt.models.layers.head import SoftmaxHead

SOURCES, TARGETS = map(list, zip(*PAIRS[:1500], strict=True))
LINES = [source for source, _ in UNSEEN]


@pytest.fixture(scope="module")
def shortlist(translator, tmp_path_factory):
    """With few frequent tokens, so that most of a translation comes from its own."""
    path = tmp_path_factory.mktemp("shortlist") / "learnt"
    translator.learn_shortlist(path, SOURCES, TARGETS, frequent=10)
    return path


def made_up(path, tokenizers, frequent=(), candidates=lambda token: (), directions=("",)):
    lists = [list(candidates(token)) for token in range(tokenizers.source.vocabulary.size)]
    arrays = (np.array(one, dtype=np.int64) for one in (frequent, [*chain(*lists)], np.cumsum([0, *map(len, lists)])))
    Shortlist(*arrays, directions, vocabulary_digest(tokenizers)).save(path)
    return path


def masked_log_probs(model, source, prefix, allowed):
    log_probs = uncached_log_probs(model, source, prefix)
    mask = torch.full_like(log_probs[0], -torch.inf).index_fill_(0, torch.tensor(sorted(allowed)), 0)
    return (log_probs + mask).log_softmax(1)


def with_shortlists(segments, shared, own):
    key = segments[0].pool_key._replace(shortlist=np.array(shared, np.int64).tobytes())
    return [
        one._replace(pool_key=key, shortlist=np.array(ids, np.int64)) for one, ids in zip(segments, own, strict=True)
    ]


@pytest.mark.parametrize("name", ["transformer", "transformer-distance-copy", "lstm", "universal-act", "example"])
def test_greedy_search_takes_the_best_token_of_each_sentences_own_shortlist(name):
    model, sources, shared = build(MODELS[name]), random_ids([3, 7, 1, 5, 4]), [3, 4, 5]
    own = [random.Random(row).sample(range(6, 20), row) for row in range(len(sources))]
    results = decode(
        model, with_shortlists(segments_for(sources, beam=1, max_output_length=6, batch_size=2), shared, own)
    )
    for source, ids, ((tokens, log_prob, *_),) in zip(sources, own, results, strict=True):
        log_probs = masked_log_probs(model, source, tokens, shared + ids)
        assert log_prob == pytest.approx(log_probs[range(len(tokens) + 1), [*tokens, 3]].sum().item(), abs=1e-3)
        log_probs[0, 3] = -torch.inf
        assert log_probs.argmax(1).tolist()[:6] == [*tokens, 3][:6]


def test_a_shortlist_needs_no_sync_inside_a_cuda_graph():
    model, sources = build(MODELS["transformer"]), random_ids([3, 7, 1, 5, 4, 2, 6])
    segments = with_shortlists(
        segments_for(sources, batch_size=3), [3, 4], [range(5 + row, 12 + row) for row in range(7)]
    )
    assert_same(decode(model, segments, as_on_a_gpu=True, graphs=True), decode(model, segments))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    "options",
    [
        {"beam": 1},
        {"nbest": 3},
        {"no_repeat_ngram_size": 2},
        {"sample": True, "top_k": 3},
        {"sample": True, "top_k": 200},
        {"sample": True, "top_p": 0.9},
        {"target_prefix": "Qxz %"},
        {"draft": "source", "task": "translate"},
        {"suppress_words": ["hat"], "beam": 1},
    ],
    ids=str,
)
def test_the_kernels_give_what_masking_the_whole_layer_does(trained, shortlist, precision, options, monkeypatch):
    def search():
        with nmt.Translator.load(trained, devices="cpu", precision=precision) as translator:
            return list(translator.search(LINES[:12], shortlist=shortlist, **options))

    ours = search()
    monkeypatch.setattr(SoftmaxHead, "kernel_output", None)
    assert_alike(ours, search())


def test_the_whole_output_layer_is_never_computed(trained, shortlist, monkeypatch, kernels):
    with nmt.Translator.load(trained, devices="cpu", precision="int8") as translator:
        monkeypatch.setattr("nmt.models.layers.smoothed_logits.SmoothedLogits.__call__", None)
        assert all(translator.translate(LINES[:3], shortlist=shortlist))
        with pytest.raises(TypeError):
            translator.translate(LINES[:3])


@pytest.mark.parametrize("beam", [1, 4])
def test_a_result_does_not_depend_on_its_batch(trained, shortlist, beam, tmp_path, kernels):
    config = nmt.TransformerConfig(encoder_layers=1, decoder_layers=1, width=32, heads=1)  # wide enough for the kernels
    spec = replace(load_spec(trained), config=config, size_limit=None)
    save_model(tmp_path / "model", spec, build(config, spec.tokenizers.target.vocabulary.size))
    with nmt.Translator.load(tmp_path / "model", devices="cpu", precision="int8") as translator:
        options = {"beam": beam, "max_output_length": 8}
        together = list(translator.search(LINES[:20], shortlist=shortlist, batch_size=7, **options))
        assert together == [translator.submit(line, shortlist=shortlist, **options).result() for line in LINES[:20]]
        assert together != list(translator.search(LINES[:20], **options))


def test_a_learnt_shortlist_keeps_the_translations(translator, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "nmt"):
        translator.learn_shortlist(tmp_path / "own", SOURCES)
    assert "covers" in caplog.text and "harm" not in caplog.text
    ours, whole = (translator.translate(LINES, shortlist=one) for one in (tmp_path / "own", None))
    assert sum(map(str.__eq__, ours, whole)) >= 0.95 * len(LINES)


def test_a_token_that_was_never_seen_still_gets_its_other_spellings(trained):
    tokenizers = load_spec(trained).tokenizers
    learnt = learning.learn_shortlist([[5]] * 20, [[6]] * 20, tokenizers, [""], frequent=1)
    names = tokenizers.target.id_to_token()
    (token,) = (token for token, name in names.items() if name == "▁M")
    found = {names[other] for other in learnt.candidates[learnt.offsets[token] : learnt.offsets[token + 1]]}
    assert found == {"M", "m", "▁M", "▁m"} & {*names.values()} > {"▁M"}


def test_learning_finds_each_words_translation_among_random_neighbours(trained, monkeypatch):
    monkeypatch.setattr(learning, "_spelling_variants", lambda _: np.zeros((2, 0), np.int64))
    tokenizers, rng = load_spec(trained).tokenizers, random.Random(0)
    sources = [rng.choices(range(10, 110), range(100, 0, -1), k=8) for _ in range(3000)]
    targets = [[token + 200 for token in source] + source[:1] for source in sources]
    learnt = learning.learn_shortlist(sources, targets, tokenizers, [""], frequent=5)
    counts = Counter(token + 200 for source in sources for token in {*source})  # a copy needs no place
    assert [counts[token] for token in learnt.frequent] == [count for _, count in counts.most_common(5)]
    rare = [token for token in range(10, 100) if token + 200 not in learnt.frequent]
    assert [learnt.candidates[learnt.offsets[token]] - 200 for token in rare] == rare


def test_the_frequent_tokens_grow_with_what_the_sources_cannot_predict(trained, monkeypatch, caplog):
    monkeypatch.setattr(learning, "_SIZES", [25, 50, 100, 200])
    tokenizers, rng = load_spec(trained).tokenizers, random.Random(0)
    sources = [[rng.randrange(10, 110)] for _ in range(4000)]
    predictable, unrelated = [[token + 200] for (token,) in sources], [[rng.randrange(200, 350)] for _ in sources]
    sizes = [len(learning.learn_shortlist(sources, one, tokenizers, [""]).frequent) for one in (predictable, unrelated)]
    assert sizes == [25, 150] and "harm" not in caplog.text
    learning.learn_shortlist(sources, unrelated, tokenizers, [""], frequent=25)
    assert "will harm translations" in caplog.text


def test_a_long_sentence_loses_its_worst_candidates_and_no_required_token(trained, tmp_path):
    tokenizers = load_spec(trained).tokenizers
    path = made_up(
        tmp_path / "list",
        tokenizers,
        candidates=lambda token: [token + 100 * rank for rank in (1, 2, 3)] * (token < 190),
    )
    selector, options = TokenSelector(path, tokenizers), RequestOptions(SearchConfig(max_output_length=5))
    shared = {*np.frombuffer(selector.shared, np.int64).tolist()}
    long, forced = selector.select([options.segment(range(90, 190)), options.segment(range(10, 250), range(250, 400))])
    assert len(long.shortlist) == long.pool_key.capacity == 256
    assert {*range(90, 290)} - shared <= {*long.shortlist.tolist()} < {*range(90, 390)}
    assert forced.pool_key.capacity == 1024 and {*range(10, 400)} - shared <= {*forced.shortlist.tolist()}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_terms_prefixes_and_protected_spans_are_never_shut_out(trained, tmp_path, precision):
    empty = made_up(tmp_path / "empty", load_spec(trained).tokenizers)
    with nmt.Translator.load(trained, devices="cpu", precision=precision) as translator:
        (term,) = translator.translate(
            ["My doctor lost two euros."], glossary={"doctor": "Wüstenfuchs Ω"}, shortlist=empty
        )
        (prefixed,) = translator.translate(["My doctor lost."], target_prefix="Ach, Ω", shortlist=empty, beam=1)
        (span,) = translator.translate(["My doctor lost https://example.org/a today."], shortlist=empty)
    assert "Wüstenfuchs Ω" in term and prefixed.startswith("Ach, Ω") and "https://example.org/a" in span


@pytest.mark.slow
def test_with_two_vocabularies_a_name_and_a_placeholder_can_be_copied(short_corpus, tmp_path):
    config = small_run(short_corpus, tmp_path / "run", max_steps=1)
    config.data.joint_vocab = False
    tokenizers = load_spec(nmt.fit(config)).tokenizers
    selector = TokenSelector(made_up(tmp_path / "empty", tokenizers), tokenizers)
    (segment,) = selector.select([RequestOptions(SearchConfig()).segment(*tokenizers.source.encode(["Meine Zoë X2"]))])
    allowed = {*segment.shortlist.tolist(), *np.frombuffer(selector.shared, np.int64).tolist()}
    assert all({*ids} <= allowed for ids in tokenizers.target.encode(["Meine Zoë X2", "X2 Zoë"]))
    assert len(allowed) < 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "bart", "marian", "nllb", "mbart"])
def test_an_import_in_int8_is_unchanged_by_a_shortlist_of_everything_and_keeps_to_a_small_one(name, tmp_path):
    is_multilingual = name in multilingual.MAKERS
    folder = multilingual.published(name) if is_multilingual else pretrained.checkpoint(name)
    options = {"max_output_length": 8} | ({"source_lang": "en", "target_lang": "de"} if is_multilingual else {})
    with nmt.Translator.load(folder, devices="cpu", precision="int8") as translator:
        translator.learn_shortlist(tmp_path / "all", SOURCES[:50], TARGETS[:50], frequent=10**6, **options)
        whole = list(translator.search(LINES[:5], **options))
        assert_alike(translator.search(LINES[:5], shortlist=tmp_path / "all", **options), whole)
        translator.learn_shortlist(tmp_path / "few", SOURCES[:50], TARGETS[:50], frequent=1, **options)
        few = list(translator.search(LINES[:5], shortlist=tmp_path / "few", **options))
        assert [one[0].tokens for one in few] != [one[0].tokens for one in whole]
        with pytest.raises(nmt.UserError, match="was learnt for the languages or source tag"):
            other = {"target_lang": "ru"} if is_multilingual else {"source_prefix": "in French: "}
            translator.translate(LINES[:1], shortlist=tmp_path / "few", **options | other)


@pytest.mark.slow
def test_an_ensemble_and_worker_processes_take_a_shortlist(trained, translator, shortlist):
    expected = list(translator.search(LINES[:8], shortlist=shortlist))
    for model, devices in (([trained, trained], "cpu"), (trained, 2)):
        with nmt.Translator.load(model, devices=devices, precision="fp32") as other:
            assert_alike(other.search(LINES[:8], shortlist=shortlist), expected)


def test_the_command_learns_from_a_table_and_translates_with_it(trained_copy, translator, shortlist, run, tmp_path):
    table = write_lines(
        tmp_path / "pairs.tsv", ["source\ttarget\r", *("\t".join(pair) + "\r" for pair in PAIRS[:1500])]
    )
    model, lines = f"model={trained_copy}", f"input={write_lines(tmp_path / 'lines', LINES[:9])}"
    assert "learn one with nmt-shortlist" in run("translate", model, lines, "shortlist=true", fails=True)
    run("shortlist", model, f"input={table}", f"target={table}", "frequent=10")
    assert (trained_copy / "shortlist.safetensors").read_bytes() == shortlist.read_bytes()
    for name, same in (("true", shortlist), (trained_copy, shortlist), (shortlist, shortlist), ("false", None)):
        printed = run("translate", model, lines, f"shortlist={name}", "precision=fp32", "devices=cpu", "format=text")
        assert printed.splitlines() == translator.translate(LINES[:9], shortlist=same)


def test_mistakes_get_one_line_and_overwrite_nothing(trained_copy, shortlist, run, tmp_path):
    model, text = f"model={trained_copy}", write_lines(tmp_path / "text", SOURCES[:5])
    assert "cannot be learnt from 5 sentences" in run("shortlist", model, f"input={text}", f"target={text}", fails=True)
    for output in (text, trained_copy / "model.safetensors"):
        assert "is not a shortlist" in run("shortlist", model, f"input={text}", f"output={output}", fails=True)
    assert "give output=FILE" in run("shortlist", "model=owner/name", f"input={text}", fails=True)
    tensors, header = load_tensors(shortlist, "")
    write_tensors(tmp_path / "newer", tensors, header | {"format_version": 99})
    write_tensors(tmp_path / "other", tensors, header | {"vocabularies": "0"})
    write_tensors(tmp_path / "outside", tensors | {"frequent": tensors["frequent"] + 10**6}, header)
    (tmp_path / "flipped").write_bytes(shortlist.read_bytes()[:-1] + b"\x7f")
    expected = {"newer": "upgrade nmt", "other": "another vocabulary", "outside": "do not fit", "flipped": "checksum"}
    expected |= {text: "nmt-shortlist", trained_copy / "model.safetensors": "is not a shortlist"}
    for path, message in expected.items():
        assert message in run("translate", model, f"input={text}", f"shortlist={path}", fails=True)
    error = run("translate", model, f"input={text}", f"target={text}", f"shortlist={shortlist}", fails=True)
    assert "scoring does not search" in error


def test_a_replaced_file_is_read_again(translator, trained, tmp_path):
    tokenizers = load_spec(trained).tokenizers
    path = made_up(tmp_path / "list", tokenizers)
    assert translator.translate(LINES[:2], shortlist=path) != (whole := translator.translate(LINES[:2]))
    made_up(path, tokenizers, range(tokenizers.target.vocabulary.size))
    assert translator.translate(LINES[:2], shortlist=path) == whole
