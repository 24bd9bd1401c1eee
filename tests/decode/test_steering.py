"""Forced prefixes, minimum lengths, n-gram blocking and sampling, and the options that cannot be combined."""

from collections import Counter
from itertools import product
from pathlib import Path

import engines
import pytest
import torch
import transformers
from helpers import UNSEEN, forced_log_prob, random_ids, random_model, uncached_log_probs, write_lines
from pretrained import checkpoint, pytestmark  # noqa: F401

import nmt
from nmt.decode import windows
from nmt.decode.search import sampling
from nmt.ops.backend import REFERENCE

SOURCES, TARGETS = map(list, zip(*UNSEEN[:12], strict=True))


def search(model, sources, prefixes, **options):
    return engines.search(model, sources, len(model.head.weight), each=[{"prefix": one} for one in prefixes], **options)


def has_repeats(tokens, size):
    runs = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return len(set(runs)) < len(runs)


@pytest.mark.parametrize("size", [0, 1, 2])
def test_a_wide_beam_finds_all_that_prefixes_and_blocking_allow_in_order(size):
    model, sources, prefixes = random_model(7), [[4, 6], [5], [6, 6, 4]], [[5], [], [4, 6]]
    options = {"beam": 120, "nbest": 120, "max_output_length": 4, "length_penalty": 0, "no_repeat_ngram_size": size}
    space = [list(ids) for length in (1, 2, 3, 4) for ids in product([4, 5, 6], repeat=length)]
    results = search(model, sources, prefixes, **options)
    for source, prefix, candidates in zip(sources, prefixes, results, strict=True):
        allowed = [ids for ids in space if ids[: len(prefix)] == prefix and not (size and has_repeats(ids, size))]
        assert sorted(one.tokens for one in candidates) == sorted(allowed)
        assert candidates[0].log_prob == pytest.approx(
            max(forced_log_prob(model, source, ids) for ids in allowed), abs=1e-4
        )


@pytest.mark.parametrize("size", [1, 3])
def test_a_draft_gives_greedy_searchs_result_and_a_prefix_may_repeat_itself(size):
    model, sources = random_model(copy=True), random_ids([7, 2, 9])
    prefixes = [[5, 5, 5, 5, 5], [], sources[2][:3]]
    greedy, drafted = (
        [best.tokens for (best,) in search(model, sources, prefixes, no_repeat_ngram_size=size, **options)]
        for options in ({"beam": 1}, {"draft": "source"})
    )
    assert greedy == drafted and greedy[0][:5] == [5] * 5 and not has_repeats(greedy[1], size)


@pytest.mark.parametrize("beam", [1, 3])
def test_blocking_gives_what_transformers_gives(beam):
    folder = checkpoint("t5")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(SOURCES, return_tensors="pt", padding=True)
    ours, options = (
        nmt.Translator.load(folder, devices="cpu", precision="fp32"),
        {"beam": beam, "max_output_length": 40},
    )
    suppressed = [[token] for token in ours._spec.tokenizers.target.vocabulary.suppressed_tokens]
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(
        **inputs,
        num_beams=beam,
        no_repeat_ngram_size=2,
        min_new_tokens=1,
        max_new_tokens=40,
        bad_words_ids=suppressed,
        **({"early_stopping": True} if beam > 1 else {}),
    )
    blocked = [list(best.tokens) for (best,) in ours.search(SOURCES, no_repeat_ngram_size=2, **options)]
    # At the length limit they end without EOS, and so rank their last beams in another way.
    ended = {row: ids[1 : ids.index(1)] for row, ids in enumerate(theirs.tolist()) if 1 in ids}
    # They also stop before the leading hypothesis has ended, so ours may be longer.
    compared = [row for row in ended if beam == 1 or len(blocked[row]) <= len(ended[row])]
    assert compared and all(blocked[row] == ended[row] for row in compared)
    assert blocked != [list(best.tokens) for (best,) in ours.search(SOURCES, **options)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"beam": 1}, {"sample": True}, {"glossary": {"the": "Zorro"}}], ids=str)
def test_each_line_gets_its_own_prefix(translator, options, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_LINES", 5)
    starts = [" ".join(target.split()[: row % 4]) for row, target in enumerate(reversed(TARGETS))]
    starts[1] = "李 said " * 30  # longer than the usual limit
    outputs = translator.translate(SOURCES, target_prefixes=iter(starts), **options)
    assert all(output.startswith(start.strip()) for output, start in zip(outputs, starts, strict=True))
    assert outputs[::4] == translator.translate(SOURCES, **options)[::4]


@pytest.mark.parametrize("name", ["t5", "bart", "bart-untied", "marian-separate"])
def test_pretrained_models_take_a_prefix_that_they_can_write(name):
    translator = nmt.Translator.load(checkpoint(name), devices="cpu", precision="fp32")
    assert all(text.startswith("Der Bäcker") for text in translator.translate(SOURCES[:2], target_prefix="Der Bäcker"))
    if "bart" not in name:  # its bytes spell anything
        with pytest.raises(nmt.UserError, match="line 2: this model's vocabulary cannot write"):
            translator.translate(SOURCES[:2], target_prefixes=["", "李"])


def test_a_line_that_is_split_has_its_prefix_once_and_a_blank_one_none(translator):
    long, blank = translator.translate([" ".join(SOURCES), " "], target_prefix="Zorro")
    assert long.startswith("Zorro") and long.count("Zorro") == 1 and blank == ""


def test_a_line_that_is_split_still_has_all_its_samples(translator):
    (results,) = translator.search([" ".join(SOURCES[:3])], sample=True, temperature=2, nbest=5, max_input_length=20)
    scores = [one.score for one in results]
    assert len({one.text for one in results}) == 5 and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    "options",
    [{"nbest": 4}, {"beam": 1}, {"sample": True}, {"draft": "source"}, {"glossary": {"dog": "Zorro"}}],
    ids=str,
)
def test_each_sentence_has_the_minimum_length_even_above_the_default_limit(translator, options):
    *lines, blank = translator.search(["A dog.", "A dog. A man.", " "], min_output_length=40, **options)
    for count, hypotheses in enumerate(lines, 1):
        sentences = [bytes(token != 3 for token in one.tokens).split(b"\0") for one in hypotheses]
        assert all(len(parts) == count and min(map(len, parts)) >= 40 for parts in sentences)
    assert blank[0].tokens == ()


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_the_minimum_and_the_maximum_count_the_same_tokens(name):
    translator = nmt.Translator.load(checkpoint(name), devices="cpu", precision="fp32")
    eos = translator._spec.tokenizers.target.vocabulary.eos
    ends_early = [transformers.SequenceBiasLogitsProcessor({(eos,): 100.0})]
    for limit in (7, None):
        options = {"min_output_length": 7, "max_output_length": limit, "logits_processors": ends_early}
        assert {len(best.tokens) for (best,) in translator.search(SOURCES[:3], **options)} == {7 + (name == "bart")}
    if name == "bart":
        with pytest.raises(nmt.UserError, match="min_output_length does not fit in the 96 positions"):
            translator.translate(SOURCES, min_output_length=95)


def test_the_command_reads_prefixes_from_a_file(run, trained):
    write_lines(Path("in"), SOURCES[:3])
    Path("starts").write_bytes(b"\xef\xbb\xbfZorro\r\n\r\n${x} [y]\r\n")
    first, _, third = run("translate", f"model={trained}", "input=in", "target_prefixes=starts").splitlines()
    assert first.startswith("Zorro") and third.startswith("${x} [y]")
    write_lines(Path("starts"), ["Zorro"])
    assert "in has 3, starts has 1" in run(
        "translate", f"model={trained}", "input=in", "target_prefixes=starts", fails=True
    )


@pytest.mark.parametrize("size", [12, 700])
@pytest.mark.parametrize(("temperature", "k", "p"), [(1, 0, 1), (0.5, 0, 1), (1.5, 5, 1), (1, 0, 0.8), (0.7, 9, 0.9)])
def test_tokens_are_drawn_as_transformers_weighs_them(size, temperature, k, p):
    """Evenly spaced uniforms give each token its probability. The flat row's nucleus is wider than _TYPICAL_NUCLEUS."""
    rows, draws = (torch.randn(2, size) * torch.tensor([[3.0], [0.3]])).log_softmax(1), 2000
    rows[:, [0, 5, size - 1]] = -torch.inf
    expected = transformers.TemperatureLogitsWarper(float(temperature))(None, rows)
    expected = transformers.TopPLogitsWarper(p)(None, transformers.TopKLogitsWarper(k or size)(None, expected)).softmax(
        1
    )
    uniforms = (torch.arange(draws) / draws).repeat_interleave(2)[:, None]
    best, tokens = rows.topk(k) if k else (rows, torch.arange(size).expand(2, -1))
    indices = sampling.sample_tokens((best / temperature).softmax(1).repeat(draws, 1), p, uniforms, REFERENCE)
    drawn = tokens.repeat(draws, 1).gather(1, indices).view(draws, 2)
    fractions = torch.stack([column.bincount(minlength=size) / draws for column in drawn.T])
    assert (fractions - expected).abs().max() < 1.1 / draws and not fractions[expected == 0].any()


def test_whole_samples_follow_the_models_distribution_and_keep_its_scores():
    model, source, count = random_model(6), [4, 5], 4000
    first = engines.request_options(sample=True, nbest=count, max_output_length=2).segment(source, seed=(1,))
    results = [one for (one,) in engines.run(model, [first._replace(sample=index) for index in range(count)], 6)]
    fractions = Counter(tuple(one.tokens) for one in results)
    for first, second in product([4, 5], [3, 4, 5]):
        steps = uncached_log_probs(model, source, [first])
        expected = steps[0, 4:].softmax(0)[first - 4] * steps[1, 3:].softmax(0)[second - 3]
        assert fractions[(first,) if second == 3 else (first, second)] / count == pytest.approx(
            expected.item(), abs=0.025
        )
    for one in results[::500]:
        assert one.log_prob == pytest.approx(forced_log_prob(model, source, one.tokens), abs=1e-4)


def test_a_seed_fixes_the_samples_whatever_the_batches(translator, monkeypatch):
    lines, options = SOURCES + SOURCES[:1] * 6, {"sample": True, "temperature": 1.5}
    random_state, samples = torch.get_rng_state(), translator.translate(lines, **options)
    monkeypatch.setattr(windows, "WINDOW_LINES", 5)
    assert (
        samples
        == translator.translate(lines, batch_size=2, **options)
        != translator.translate(lines, seed=2, **options)
    )
    assert len(set(samples[-6:])) > 3, "a line that is repeated gets new samples"
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0.001}], ids=str)
def test_the_narrowest_sampling_is_greedy_search(translator, options):
    assert translator.translate(SOURCES, sample=True, **options) == translator.translate(SOURCES, beam=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": True, "beam": 2}, "beam and sample cannot"),
        ({"sample": True, "draft": "source"}, "draft and sample cannot"),
        ({"rounds": 2, "glossary": {}}, "glossary and rounds cannot"),
        ({"rounds": 2, "target_prefixes": ["a"]}, "rounds and target_prefixes cannot"),
        ({"target_prefix": "a", "target_prefixes": ["a"]}, "only one prefix"),
        ({"top_k": 5}, "top_k has no effect without sample=true"),
        ({"sample": True, "top_p": 0}, "top_p must be above 0"),
        ({"sample": True, "temperature": 0}, "temperature must be at least"),
        ({"target_prefix": "a b c d e", "max_output_length": 2}, "line 1 needs .* raise max_output_length"),
        ({"min_output_length": 3, "max_output_length": 2}, "min_output_length=3 is above max_output_length=2"),
        ({"target_prefix": ["a"]}, "target_prefix must be a string"),
        ({"target_prefixes": []}, "one ends after 0 lines"),
        ({"target_prefixes": "a"}, "not one string"),
    ],
)
def test_conflicting_options_are_rejected(translator, options, message):
    with pytest.raises(nmt.UserError, match=message):
        translator.translate(["A dog."], **options)
