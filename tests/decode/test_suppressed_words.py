"""`suppress_words`, against a regular expression on the detokenized text."""

import random
import re
from collections import Counter
from itertools import product
from pathlib import Path

import engines
import numpy as np
import pytest
from helpers import LSTM, MODELS, UNSEEN, build, forced_log_prob, random_ids, uncached_log_probs, write_lines
from mock_cuda import Graph, install
from pretrained import checkpoint, pytestmark, t5_small  # noqa: F401

import nmt
from nmt.data.tokenizers.segmented import SegmentedTokenizer
from nmt.decode.ensemble import Ensemble
from nmt.decode.suppressed_words import SuppressedWords, compile_words
from nmt.text.normalization import clean_output

SOURCES, TARGETS = map(list, zip(*UNSEEN[:12], strict=True))
EOS, PIECES = 3, (b"", b"", b"", b" ", b" a", b"b", b" ab", b"-", b" b")
SIZE = len(PIECES)


def has(words, text):
    """Spaces around punctuation do not matter, and each Chinese character is a word."""
    text, words = (
        " ".join(["", *re.findall(r"[^\W_\u4e00-\u9fff]+|\S", text), ""]),
        [" ".join(["", *re.findall(r"[^\W_\u4e00-\u9fff]+|\S", word), ""]) for word in words],
    )
    return any(word in text if word.isupper() else word.casefold() in text.casefold() for word in words)


def spell(tokens):
    return b"".join(PIECES[token] for token in tokens).decode()


def toy_segments(sources, words, **options):
    return engines.segments_for(sources, suppressed_words=SuppressedWords(tuple(words), PIECES), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own", "t5", "bart", "marian-separate"])
def test_exactly_the_tokens_that_end_a_word_are_suppressed(name, trained):
    tokenizer = nmt.Translator.load(trained if name == "own" else checkpoint(name))._spec.tokenizers.target
    words, rng = ["der", "Bäcker", "ein e", "a-b", "e.", "US", "s", "12", "李", "groß"], random.Random(0)
    automaton, vocabulary = compile_words(words, tokenizer), tokenizer.vocabulary
    texts = [
        "Der",
        'x "der',
        "x-DER",
        "oder",
        "Bäcker",
        "Ein e",
        "a - b",
        "us",
        "US",
        "GROSS",
        "12",
        "明李",
        "der–",
        "derä",
    ]
    outputs = [ids[:end] for ids in tokenizer.encode(texts) for end in range(len(ids) + 1)]
    ordinary = [token for token in sorted(tokenizer.id_to_token()) if token not in (vocabulary.eos, vocabulary.unk)]
    outputs += [[*output, rng.choice(ordinary)] for output in outputs[::2]]
    letter = [token for token, name in tokenizer.id_to_token().items() if name == "l"]
    outcomes = Counter()
    for output, is_last in product(outputs, [False, True]):
        ending = [] if is_last else letter  # a letter hides a word that has not ended yet
        if has(words, clean_output(tokenizer.decode([output + letter])[0])):
            continue
        texts = tokenizer.decode([[*output, token, *ending] for token in ordinary] + [output])
        expected = {
            token
            for token, text in zip([*ordinary, vocabulary.eos], texts, strict=True)
            if has(words, clean_output(text))
        }
        found = set(np.concatenate(automaton.next_tokens(output, is_last)).tolist()) & {*ordinary, vocabulary.eos}
        assert found == expected, texts[-1]
        if not is_last:
            assert expected == {
                one for one in [*ordinary, vocabulary.eos] if automaton.last_match([*output, one]) is not None
            }
        outcomes[vocabulary.eos in found] += 1
    assert min(outcomes[True], outcomes[False]) > 5


@pytest.mark.parametrize(
    ("subwords", "absent", "present"),
    [
        (None, "Fahr rad Räder", "ein Bär ."),
        ("bpe", "Fahr@@ rad Bär@@ en Eis@@ Bär", "ein B@@ är"),
        ("spm", "▁Fahr rad ▁Bär en ▁Eis Bär", "▁ein ▁B <0xC3> <0xA4> r"),
    ],
)
def test_segmented_text_is_matched_as_joined(subwords, absent, present):
    tokenizer = SegmentedTokenizer(sorted({"a", *absent.split(), *present.split()}))
    words = compile_words(["bär", "rad" if subwords else "Fahrrad"], tokenizer, subwords)
    for text, ids in zip([absent, present], tokenizer.encode([absent, present]), strict=True):
        output = [*ids, tokenizer.vocabulary.eos]
        steps = [(output[:end], output[end]) for end in range(len(output))]
        assert any(words.last_match([*before, token]) is not None for before, token in steps) == (text == present)
        assert any(token in np.concatenate(words.next_tokens(before, False)) for before, token in steps) == (
            text == present
        )


@pytest.mark.parametrize("words", [["ab"], ["a", "b b"], ["a-", "abb"]], ids=str)
def test_a_wide_beam_finds_all_outputs_without_the_words(words):
    model, source = build(MODELS["transformer"], SIZE), [4, 6]
    (candidates,) = engines.run(model, toy_segments([source], words, beam=160, nbest=160, max_output_length=3), SIZE)
    space = [list(ids) for length in (1, 2, 3) for ids in product(range(4, SIZE), repeat=length)]
    assert sorted(one.tokens for one in candidates) == sorted(ids for ids in space if not has(words, spell(ids)))
    assert candidates[0].log_prob == pytest.approx(forced_log_prob(model, source, candidates[0].tokens), abs=1e-4)


def backtracking_greedy(model, source, words, limit):
    """Without a cache, and on text."""
    output, tried = [], set()
    while True:
        ranked = uncached_log_probs(model, source, output)[-1].argsort(descending=True).tolist()
        allowed = [one for one in ranked if one >= EOS + (not output) and (*output, one) not in tried]
        output.append(allowed[0] if len(output) < limit else EOS)
        if has(words, spell(output) + "x"):
            start = max(start for start in range(len(output)) if has(words, spell(output[start:]) + "x"))
            tried.add(tuple(output[: start + 1]))
            del output[start:]
        if output[-1:] == [EOS]:
            return output[:-1]


@pytest.mark.parametrize("on_a_gpu", [False, True])
@pytest.mark.parametrize("name", ["transformer", "transformer-distance-copy", "universal", "ensemble"])
def test_greedy_search_goes_back_to_the_start_of_the_word(name, on_a_gpu, monkeypatch):
    install(monkeypatch)
    model = build(MODELS.get(name, MODELS["transformer"]), SIZE)
    searched, sources = Ensemble([model, model]) if name == "ensemble" else model, random_ids([2, 5, 3, 4, 1], SIZE)
    options = {"beam": 1, "max_output_length": 6, "batch_size": 3}
    plain = engines.search(model, sources, SIZE, **options)
    words = sorted({spell(best.tokens).split()[-1] for (best,) in plain})[:3]
    results = engines.run(searched, toy_segments(sources, words, **options), SIZE, graphs=on_a_gpu)
    assert [best.tokens for (best,) in results] != [best.tokens for (best,) in plain] and Graph.captures == 0
    for source, (best,) in zip(sources, results, strict=True):
        assert best.tokens == backtracking_greedy(model, source, words, 6)
        assert best.log_prob == pytest.approx(forced_log_prob(model, source, best.tokens), abs=1e-4)


@pytest.mark.parametrize("config", [MODELS["transformer"], LSTM], ids=["backtracking", "recurrent"])
def test_samples_never_have_the_words_even_if_few_others_are_left(config):
    model, words = build(config, SIZE), ["a", "b", "-"]
    options = {"sample": True, "min_length": 150, "max_output_length": 150}
    work = toy_segments([[4, 5]] * 4, words, each=[{"seed": (row,)} for row in range(4)], **options)
    for (best,) in engines.run(model, work, SIZE):
        assert len(best.tokens) == 150 and not has(words, spell(best.tokens))
        assert best.log_prob == pytest.approx(forced_log_prob(model, [4, 5], best.tokens), abs=1e-2)


def test_a_sample_that_backtracks_draws_again_from_the_other_tokens():
    model, count = build(MODELS["transformer"], SIZE), 1500
    each = [{"seed": (row,)} for row in range(count)]
    probs = uncached_log_probs(model, [4, 5], [])[0].exp()
    work = toy_segments([[4, 5]] * count, ["b"], each=each, sample=True, max_output_length=1)
    drawn = Counter(best.tokens[0] for (best,) in engines.run(model, work, SIZE))
    expected = probs[[4, 6, 7]] / probs[[4, 6, 7]].sum()
    assert [drawn[token] / count for token in (4, 6, 7)] == pytest.approx(expected.tolist(), abs=0.04)


@pytest.mark.parametrize(
    "options",
    [
        {"nbest": 4},
        {"beam": 1},
        {"beam": 1, "max_output_length": 3},
        {"beam": 2, "max_output_length": 3},
        {"sample": True, "nbest": 3},
        {"draft": "source", "task": "translate"},
        {"glossary": {"the": "Zorro"}},
        {"glossary": {"the": "Zorro"}, "beam": 1},
        {"beam": 1, "target_prefix": "Zorro", "logits_processors": [lambda _, scores: scores]},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_words_are_absent_in_every_search(translator, options):
    counts = Counter(re.findall(r"\w+", " ".join(translator.translate(SOURCES, **options)).lower()))
    words = [word for word, _ in counts.most_common(8) if not word.startswith("zorro")]
    hypotheses = [one for line in translator.search(SOURCES, suppress_words=words, **options) for one in line]
    assert not any(has(words, one.text) or "suppressed_word" in one.warnings for one in hypotheses)


@pytest.mark.parametrize("options", [{"beam": 1}, {"sample": True}, {}], ids=str)
def test_parts_of_words_and_blank_entries_change_nothing(translator, options):
    plain = translator.translate(SOURCES, **options)
    words = re.findall(r"\w{4,}", " ".join(plain))
    parts = {part for word in words for part in (word[:-1], word[1:], word + "x") if not has([part], " ".join(plain))}
    assert translator.translate(SOURCES, suppress_words={*parts, "", " "}, **options) == plain


def test_requests_with_different_words_share_a_batch(translator):
    words = translator.translate(SOURCES[:1])[0].rstrip(".").split()
    futures = [translator.submit(SOURCES[0], suppress_words=[word]) for word in words]
    texts = [future.result()[0].text for future in futures]
    assert texts == [translator.translate(SOURCES[:1], suppress_words=[word])[0] for word in words]
    assert not any(has([word], text) for word, text in zip(words, texts, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("beam", [1, 4])
def test_t5_small_writes_other_words_instead(beam):
    translator = nmt.Translator.load(t5_small(), devices="cpu", precision="fp32")
    lines = ["A man rides a bicycle.", "I bought a new car yesterday.", "The motorway is closed."]
    options = {"source_prefix": "translate English to German: ", "beam": beam}
    bicycle, car, motorway = translator.translate(lines, suppress_words=["fahrrad", "Auto"], **options)
    assert bicycle.endswith(" Rad.") and " Fahrzeug " in car and "Autobahn" in motorway


def test_copied_text_gets_a_warning(translator):
    results = translator.search(
        ["A dog runs to www.example.org now.", "42", SOURCES[0]], suppress_words=["example", "42"]
    )
    assert ["suppressed_word" in best.warnings for (best,) in results] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_prefixes": ["", "Der ZORRO"]}, "line 2: the target prefix 'Der ZORRO' has 'zorro', which is in"),
        ({"glossary": {"dog": "Zorro-Hund"}}, "line 2: the glossary term 'Zorro-Hund' has 'zorro', which is in"),
        ({"suppress_words": "zorro"}, "suppress_words must be a list"),
        ({"suppress_words": [[5, 6]]}, "suppress_words must be a string of text"),
    ],
)
def test_conflicts_and_mistakes_are_named(translator, options, message):
    with pytest.raises(nmt.UserError, match=message):
        translator.translate(["A man.", "A dog."], **{"suppress_words": ["zorro"]} | options)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("Hund", ["Hund"]),
        ("Hund, zu Fuß", ["Hund", "zu Fuß"]),
        ("[Bär,007,1.50,1e3,true,null,no,${x}]", ["Bär", "007", "1.50", "1e3", "true", "null", "no", "${x}"]),
        ("""["3,5",don't,it's,'"',a=b]""", ["3,5", "don't", "it's", '"', "a=b"]),
        ("'ja, aber'", ["ja, aber"]),
    ],
)
def test_the_command_takes_words_as_they_are_typed(run, monkeypatch, value, words):
    configs = []
    monkeypatch.setattr("nmt.decode.translate_file.translate_file", configs.append)
    run("translate", f"suppress_words={value}")
    assert configs[0].suppress_words == words


def test_the_command_suppresses_words_and_does_not_take_a_file_for_one(run, trained, translator):
    words = translator.translate(SOURCES[:1])[0].split()[:2]
    write_lines(Path("in.txt"), SOURCES[:1])
    assert not has(words, run("translate", f"model={trained}", "input=in.txt", f"suppress_words=[{','.join(words)}]"))
    assert "takes words, not a file" in run("translate", f"model={trained}", "suppress_words=in.txt", fails=True)
