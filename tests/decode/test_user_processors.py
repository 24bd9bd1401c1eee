"""`logits_processors`, against transformers' `generate`."""

import gc
import threading
import time
import weakref
from functools import partial

import engines
import pytest
import torch
import transformers as hf
from helpers import LSTM, MODELS, UNSEEN, build, random_ids, uncached_log_probs
from mock_cuda import Graph, install
from pretrained import checkpoint, pytestmark, t5_small  # noqa: F401

import nmt
from nmt.decode import windows
from nmt.decode.ensemble import Ensemble

SOURCES = [source for source, _ in UNSEEN[:12]]
GERMAN = "translate English to German: "
LINES = ["A dog runs, and the other dog runs too.", "The house is very, very big.", "We thank the children."]
T5_EOS, EOS, BOS = 1, 3, 2


def identity(input_ids, scores):
    return scores


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def allowed_by_line(tokenizer, line, input_ids):
    start = ids_of(tokenizer, ["Der Hund", "Dieses Haus", "Vielen Dank"][line])
    return start[len(input_ids) - 1 :][:1] or list(range(1, 32000))


def t5_processors(tokenizer, sources, beam):
    ids = partial(ids_of, tokenizer)
    return {
        "repetition": hf.RepetitionPenaltyLogitsProcessor(3.0),
        "ngrams": hf.NoRepeatNGramLogitsProcessor(1),
        "bad words": hf.NoBadWordsLogitsProcessor([ids("Hund"), ids("sehr groß")], T5_EOS),
        "bias": hf.SequenceBiasLogitsProcessor([[ids("Gebäude"), 9.0], [ids("den Kindern"), -9.0]]),
        "min length": hf.MinLengthLogitsProcessor(12, T5_EOS),
        "min new tokens": hf.MinNewTokensLengthLogitsProcessor(1, 12, T5_EOS),
        "forced EOS": hf.ForcedEOSTokenLogitsProcessor(6, T5_EOS),
        "forced BOS": hf.ForcedBOSTokenLogitsProcessor(ids("Heute")[0]),
        "suppress": hf.SuppressTokensLogitsProcessor(ids("ist Hund")),
        "suppress at begin": hf.SuppressTokensAtBeginLogitsProcessor(ids("Ein Das Wir"), 1),
        "decay": hf.ExponentialDecayLengthPenalty((1, 1.6), T5_EOS, 1),
        "prefix": hf.PrefixConstrainedLogitsProcessor(partial(allowed_by_line, tokenizer), beam),
        "encoder repetition": hf.EncoderRepetitionPenaltyLogitsProcessor(4.0, sources),
        "encoder ngrams": hf.EncoderNoRepeatNGramLogitsProcessor(1, sources.where(sources != T5_EOS, 0)),
        "list": hf.LogitsProcessorList([hf.RepetitionPenaltyLogitsProcessor(3.0), hf.LogitNormalization()]),
    }


@pytest.fixture(scope="module")
def t5():
    folder = t5_small()
    theirs = hf.AutoTokenizer.from_pretrained(folder), hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as ours:
        yield ours, *theirs


@pytest.mark.slow
@pytest.mark.parametrize("beam", [1, 3])
def test_transformers_processors_give_the_same_text_with_t5_small(t5, beam):
    ours, tokenizer, model = t5
    inputs = tokenizer([GERMAN + line for line in LINES], return_tensors="pt", padding=True)
    options = {"source_prefix": GERMAN, "beam": beam, "raw": True, "max_output_length": 40}
    plain = ours.translate(LINES, **options)

    def generate(processors, **stopping):
        ids = model.generate(**inputs, logits_processor=processors, num_beams=beam, max_new_tokens=40, **stopping)
        return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    for name, processor in t5_processors(tokenizer, inputs.input_ids, beam).items():
        processors = processor if name == "list" else [processor]
        texts = ours.translate(LINES, logits_processors=processors, **options)
        expected = generate(processors, **{"early_stopping": True} if beam > 1 else {})
        if beam > 1 and texts != expected:  # our beam search also waits for the leading hypothesis
            expected = generate(processors, early_stopping=False)
        assert texts == expected != plain, name


@pytest.mark.slow
@pytest.mark.parametrize("beam", [1, 3])
def test_scores_are_those_of_transformers(t5, beam):
    ours, tokenizer, model = t5
    processors, inputs = [hf.RepetitionPenaltyLogitsProcessor(1.5)], tokenizer([GERMAN + LINES[1]], return_tensors="pt")
    ((best,),) = ours.search(LINES[1:2], source_prefix=GERMAN, beam=beam, logits_processors=processors)
    details = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 40}
    theirs = model.generate(**inputs, logits_processor=processors, num_beams=beam, **details)
    if beam == 1:
        expected = model.compute_transition_scores(theirs.sequences, theirs.scores, normalize_logits=True).mean()
    else:
        expected = theirs.sequences_scores[0]
    assert best.score == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bart", "marian"])
def test_the_first_calls_are_those_of_transformers(name):
    def record(calls, input_ids, scores):
        calls.append((input_ids, scores.clone()))
        return scores

    folder, ours, theirs = checkpoint(name), [], []
    inputs = hf.AutoTokenizer.from_pretrained(folder)(SOURCES[:1], return_tensors="pt")
    processors = [lambda input_ids, scores: record(theirs, input_ids, scores)]
    hf.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(
        **inputs, logits_processor=processors, min_new_tokens=4, max_new_tokens=4
    )
    translator = nmt.Translator.load(folder, devices="cpu", precision="fp32")
    translator.translate(SOURCES[:1], beam=1, min_output_length=4, logits_processors=[partial(record, ours)])
    assert [ids.tolist() for ids, _ in ours[:4]] == [ids.tolist() for ids, _ in theirs]
    for (_, scores), (_, expected) in zip(ours[1:4], theirs[1:], strict=True):
        assert (scores - expected)[expected.isfinite()].abs().max() < 1e-3


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("beam", [1, 30])
@pytest.mark.parametrize("name", ["transformer", "transformer-distance-copy", "lstm"])
def test_each_row_has_its_own_history_and_scores(name, beam, as_on_a_gpu):
    """Slots are refilled at different positions, and the wide beam has dead rows."""
    model, source, calls = build(MODELS[name]), [4, 9, 7], []

    def record(input_ids, scores):
        calls.append((input_ids, scores.clone()))
        return scores

    options = {"beam": beam, "batch_size": 2, "limits": [1, 4, 2, 3], "min_length": 9}
    work = engines.segments_for([source] * 4, logits_processors=(record,), **options)
    results = engines.run(model, work, as_on_a_gpu=as_on_a_gpu)
    engines.assert_same(results, engines.search(model, [source] * 4, **options))
    assert sum(len(input_ids) for input_ids, _ in calls) == beam * (2 + 5 + 3 + 4)
    for input_ids, scores in calls:
        for (start, *tokens), row in zip(input_ids[::7].tolist(), scores[::7], strict=True):
            assert start == BOS and min(tokens, default=4) > EOS
            log_probs = row.log_softmax(0) if beam == 1 else row
            assert torch.allclose(log_probs, uncached_log_probs(model, source, tokens)[-1], atol=1e-4)


@pytest.mark.parametrize("members", [1, 2])
def test_a_processor_is_never_captured_and_costs_other_requests_no_graphs(monkeypatch, members):
    install(monkeypatch)
    monkeypatch.setattr(Graph, "may_go_back", True)
    model = build(MODELS["transformer"]) if members == 1 else Ensemble([build(MODELS["transformer"]), build(LSTM)])
    sources, options = random_ids([2, 3]), {"beam": 2, "max_output_length": 5}
    work = engines.segments_for(sources, logits_processors=(hf.NoRepeatNGramLogitsProcessor(1),), **options)
    results = engines.run(model, work, graphs=True)
    assert Graph.captures == 0
    plain = engines.run(model, engines.segments_for(sources, no_repeat_ngram_size=1, **options), graphs=True)
    assert Graph.captures > 0
    engines.assert_same(results, plain)


@pytest.mark.parametrize("processors", [None, [], hf.LogitsProcessorList()], ids=repr)
def test_without_processors_the_fused_top_k_still_runs(translator, monkeypatch, processors):
    monkeypatch.delattr("nmt.decode.search.token_scorer.TokenScorer._run_processors")
    assert translator.translate(SOURCES, logits_processors=processors) == translator.translate(SOURCES)


@pytest.mark.parametrize(
    "options",
    [
        {"nbest": 3},
        {"beam": 1},
        {"draft": "source"},
        {"rounds": 2, "keep_bias": 1.0},
        {"sample": True, "nbest": 2, "top_p": 0.9},
        {"glossary": {"the": "Zorro"}},
        {"glossary": {"the": "Zorro"}, "beam": 1},
        {"target_prefix": "Zorro", "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_a_processor_applies_in_every_search_and_an_idle_one_changes_nothing(translator, options):
    lines = [*SOURCES[:3], "", ". ".join(SOURCES[3:5])]
    plain = [one for line in translator.search(lines, **options) for one in line]
    idle = [one for line in translator.search(lines, logits_processors=[identity], **options) for one in line]
    assert [one.text for one in idle] == [one.text for one in plain]
    assert [one.score for one in idle] == pytest.approx([one.score for one in plain], abs=1e-4)
    token = plain[0].tokens[-2]

    def in_place(input_ids, scores):
        scores[:, token] = -torch.inf
        return scores

    changed = list(translator.search(lines, logits_processors=[in_place], **options))
    assert not any(token in one.tokens for line in changed for one in line)
    returning = hf.SuppressTokensLogitsProcessor([token])
    assert changed == list(translator.search(lines, logits_processors=[returning], **options))


@pytest.mark.parametrize(
    ("warper", "option"),
    [
        (hf.TemperatureLogitsWarper(2.0), {"temperature": 2}),
        (hf.TopKLogitsWarper(1), {"top_k": 1}),
        (hf.TopPLogitsWarper(1e-6), {"top_k": 1}),
        (hf.MinPLogitsWarper(1.0), {"top_k": 1}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_warpers_give_the_samples_that_the_options_do(translator, warper, option):
    samples = translator.translate(SOURCES, sample=True, logits_processors=[warper])
    assert samples == translator.translate(SOURCES, sample=True, **option) != translator.translate(SOURCES, sample=True)


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 3}, {"sample": True}, {"glossary": {"the": "e"}}], ids=str)
def test_a_processor_cannot_suppress_a_prefix_or_the_eos_at_the_limit(translator, options):
    ((start,),) = translator.search(SOURCES[:1], target_prefix="Zorro", max_output_length=9)
    processors = [hf.SuppressTokensLogitsProcessor([EOS, start.tokens[1]])]
    options = {"target_prefix": "Zorro", "max_output_length": 9, **options}
    for (best,) in translator.search(SOURCES[:3], logits_processors=processors, **options):
        assert best.text.startswith("Zorro") and len(best.tokens) == 9 and "truncated" in best.warnings
        assert -100 < best.score < 0


@pytest.mark.parametrize("beam", [1, 3])
def test_a_score_of_infinity_forces_a_token(translator, beam):
    def force(input_ids, scores):
        return scores.index_fill(1, torch.tensor([9 if input_ids.size(1) < 3 else EOS]), torch.inf)

    ((best,),) = translator.search(SOURCES[:1], beam=beam, logits_processors=[force])
    assert (best.tokens, best.score) == ((9, 9), 0)


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 3}, {"sample": True}], ids=str)
@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda scores: None, nmt.UserError, "faulty returned NoneType; return the scores"),
        (lambda scores: scores[:, 1:], nmt.UserError, r"faulty returned torch.float32 of \[\d, \d+\]; return"),
        (lambda scores: scores > 0, nmt.UserError, "faulty returned torch.bool"),
        (lambda scores: scores.mul_(torch.nan), nmt.UserError, "faulty returned NaN"),
        (lambda scores: scores - torch.inf, nmt.UserError, "line 1 has no possible translation: logits_processors"),
        (lambda scores: 1 / 0, ZeroDivisionError, "Raised by the logits processor faulty, given input_ids of"),
    ],
)
def test_a_faulty_processor_fails_only_its_own_request(translator, options, mistake, error, message):
    lengths, is_queued = [], threading.Event()

    def faulty(input_ids, scores):
        return mistake(scores) if input_ids.size(1) == 2 else scores

    def sound(input_ids, scores):
        is_queued.wait(30)
        lengths.append(input_ids.size(1))
        return scores

    good, bad = (translator.submit(SOURCES[0], logits_processors=[one], **options) for one in (sound, faulty))
    is_queued.set()
    with pytest.raises(error, match=message):
        bad.result()
    assert good.result()[0].text == translator.translate(SOURCES[:1], **options)[0]
    assert lengths == list(range(1, len(lengths) + 1)), "the other request was not restarted"


def test_mistakes_in_passing_processors_are_named(translator):
    per_line = hf.EncoderRepetitionPenaltyLogitsProcessor(2.0, torch.tensor([[5], [6]]))
    for lines, processors, options, message in [
        (SOURCES, identity, {}, r"must be a list, such as \[processor\], not function"),
        (SOURCES, [hf.LogitNormalization], {}, "takes functions or instances"),
        (SOURCES, [None], {}, "takes functions or instances"),
        (SOURCES[:1], [per_line], {}, r"has 2 row\(s\) of encoder_input_ids"),
        (iter(SOURCES), [hf.LogitsProcessorList([per_line])], {}, r"has 2 row\(s\) of encoder_input_ids"),
        (SOURCES[:2], [per_line], {"rounds": 2}, "leave out rounds"),
        (SOURCES, [lambda *_: translator.translate(SOURCES)], {}, "cannot use the Translator that calls it"),
    ]:
        with pytest.raises(nmt.UserError, match=message):
            translator.translate(lines, logits_processors=processors, **options)
    with pytest.raises(nmt.UserError, match="logits_processors is a search option"):
        translator.score(SOURCES, SOURCES, logits_processors=[identity])


def start_by_line(line, input_ids):
    return [20 + line] if len(input_ids) == 1 else [EOS]


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 3}, {"sample": True, "nbest": 2}], ids=str)
def test_batch_id_is_the_line_across_windows_blank_lines_and_sentences(translator, monkeypatch, options):
    monkeypatch.setattr(windows, "WINDOW_LINES", 3)
    lines = [SOURCES[0], "", "A dog runs. A man sings.", *SOURCES[1:4]]
    processors = [hf.PrefixConstrainedLogitsProcessor(start_by_line, num_beams=4)]
    results = translator.search(lines, logits_processors=processors, **options)
    assert [line[-1].tokens for line in results] == [(20,), (), (22, EOS, 22), (23,), (24,), (25,)]


def test_a_watermark_keeps_its_state_for_each_sentence(translator):
    def watermark():
        return [hf.SynthIDTextWatermarkLogitsProcessor(2, [5, 7, 11], 64, 0, 16, "cpu"), hf.TopKLogitsWarper(3)]

    flatten = hf.TemperatureLogitsWarper(50.0)
    texts = translator.translate(SOURCES[:3], beam=1, logits_processors=[flatten, *watermark()])
    alone = [translator.translate([line], beam=1, logits_processors=[flatten, *watermark()])[0] for line in SOURCES[:3]]
    assert texts == alone != translator.translate(SOURCES[:3], beam=1)


def test_a_finished_request_releases_its_processors(translator):
    processor = partial(identity)
    reference = weakref.ref(processor)
    translator.translate(SOURCES[:2], logits_processors=[processor])
    del processor
    translator.translate(SOURCES[:1])
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_engine_threads_take_turns_at_processors(trained):
    threads, is_busy, before = set(), threading.Lock(), torch.get_num_threads()

    def exclusive(input_ids, scores):
        assert is_busy.acquire(blocking=False)
        threads.add(threading.get_ident())
        time.sleep(0.002)
        is_busy.release()
        return scores

    torch.set_num_threads(2)
    try:
        with nmt.Translator.load(trained, devices="cpu") as translator:
            translator.translate(SOURCES, batch_size=2, logits_processors=[exclusive])
    finally:
        torch.set_num_threads(before)
    assert len(threads) == 2


@pytest.mark.slow
def test_worker_processes_get_one_copy_of_the_processors(trained, translator, tmp_path):
    class Unhashable(list):
        def __call__(self, input_ids, scores):
            return scores.index_fill(1, torch.tensor(self), -torch.inf)

        def __setstate__(self, state):
            with state["log"].open("a") as file:
                file.write("x")

    ((best,),) = translator.search(SOURCES[:1])
    processor, broken = Unhashable(best.tokens[:2]), Unhashable([5])
    processor.log, broken.log, lock = tmp_path / "copies", tmp_path / "missing" / "copies", threading.Lock()
    options = {"logits_processors": [processor, lambda _, scores: scores * 2], "suppress_words": ["die", "den"]}
    with nmt.Translator.load(trained, devices=2, precision="fp32") as workers:
        texts = workers.translate(SOURCES, batch_size=1, **options)
        assert texts == translator.translate(SOURCES, **options) != translator.translate(SOURCES)
        assert processor.log.read_text() in ("x", "xx")
        for faulty, message in [
            (lambda _, scores: lock and scores, "cannot be copied to a worker process .*devices=1"),
            (broken, "cannot be copied to a worker process .FileNotFoundError"),
            (lambda _, scores: None, "returned NoneType"),
        ]:
            with pytest.raises(nmt.UserError, match=message):
                workers.translate(SOURCES, logits_processors=[faulty])
        per_line = [hf.PrefixConstrainedLogitsProcessor(lambda line, ids: [20 + line if len(ids) == 1 else 3], 1)]
        assert [best.tokens for (best,) in workers.search(SOURCES[:3], logits_processors=per_line)] == [
            (20,),
            (21,),
            (22,),
        ]


@pytest.mark.slow
def test_int8_gives_processors_true_logits():
    """A repetition penalty depends on their sign, so they may not be off by a constant."""
    first = []

    def record(input_ids, scores):
        first.extend(scores.clone()[: input_ids.size(1) == 1])
        return scores

    for precision in ("fp32", "int8"):
        with nmt.Translator.load(t5_small(), devices="cpu", precision=precision) as translator:
            translator.translate(LINES[:1], source_prefix=GERMAN, beam=1, logits_processors=[record])
    assert first[0].mean().abs() > 5 and (first[0] - first[1]).mean().abs() < 1
