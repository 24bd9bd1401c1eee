"""Matching glossary terms, and lexically constrained search."""

import random
import re
from itertools import product
from typing import NamedTuple

import engines
import numpy as np
import pytest
import torch
from helpers import UNSEEN, forced_log_prob, random_ids, random_model, write_lines
from nmt.decode.processing.glossary import Glossary
from nmt.decode.terms import CompetitorCache, Competitors, Term, VocabularyMasks
from pretrained import checkpoint, pytestmark  # noqa: F401

import nmt
from nmt.decode.engine import pools
from nmt.decode.processing.direction import Direction
from nmt.decode.request import required_tokens
from nmt.io.glossary import glossary_from_mapping

SOURCES = [source for source, _ in UNSEEN[:24]]
TERMS = {"driver": "Chauffeur", "doctor": "Frau Dr. Öz", "francs": "CHF", "lost": "verloren", "a quarter": "15 min"}
EOS, SPACED, BARE, MARK = 3, (4, 5), (6, 7), 8  # a toy vocabulary: words start with SPACED and go on with BARE
PROMPT = (2,)


def glossary_for(terms, spec):
    return Glossary(glossary_from_mapping(terms), spec, "", Direction("", spec.tokenizers, []))


def holds(text, term):
    return re.search(rf"(?<!\w){re.escape(term)}(?!\w)", text) is not None


def assert_required(terms, sources, outputs):
    pairs = zip(sources, outputs, strict=True)
    required = [(terms[word], output) for source, output in pairs for word in terms if holds(source, word)]
    assert required and [pair for pair in required if not holds(pair[1], pair[0])] == []


class Constraints(NamedTuple):
    prefix: list
    terms: list


def toy_search(model, sources, constraints, **options):
    arrays = (np.isin(np.arange(9), tokens).tobytes() for tokens in ([EOS, *SPACED, MARK], [2, MARK]))
    masks = VocabularyMasks(*arrays, baseline_probes=((PROMPT, (4,)), (PROMPT, (5, 6)), (PROMPT, (7,))))
    return engines.search(model, sources, 9, each=[one._asdict() for one in constraints], masks=masks, **options)


def toy_term(rng):
    spaced = [rng.choice(SPACED), *rng.choices([*SPACED, *BARE, MARK], k=rng.randrange(3))]
    bare = rng.choice([spaced, rng.choices(BARE, k=rng.randrange(1, 3)) + spaced[1:]])
    return Term(
        str(spaced), spaced, bare, True, spaced[-1] != MARK, (PROMPT, (rng.randrange(4, 9),)), rng.choice([1, 1, 2])
    )


def toy_holds(ids, term):
    ids = [MARK, *ids, EOS]
    return any(
        ids[start : start + len(form)] == form
        and (form == term.spaced or ids[start - 1] == MARK)
        and (not term.needs_word_end or ids[start + len(form)] not in BARE)
        for form, start in product((term.spaced, term.bare), range(1, len(ids)))
    )


@pytest.mark.parametrize("seed", range(24))
def test_overlapping_terms_appear_whole_even_with_no_token_to_spare(seed):
    rng, model, sources = random.Random(seed), random_model(9), random_ids([3] * 12, 9)
    constraints = [
        Constraints(
            rng.choices(range(4, 9), k=rng.choice([0, 0, 2])), [toy_term(rng) for _ in range(rng.randint(1, 4))]
        )
        for _ in sources
    ]
    beam, limit = rng.choice([1, 2, 5]), max(required_tokens(*one) for one in constraints) + rng.choice([0, 0, 1, 9])
    options = {"beam": beam, "nbest": beam, "max_output_length": limit, "no_repeat_ngram_size": rng.choice([0, 0, 2])}
    for source, constraint, results in zip(
        sources, constraints, toy_search(model, sources, constraints, **options), strict=True
    ):
        assert results and len({tuple(one.tokens) for one in results}) == len(results)
        for one in results:
            assert all(toy_holds(one.tokens, term) for term in constraint.terms) and len(one.tokens) <= limit
            assert one.tokens[: len(constraint.prefix)] == constraint.prefix
        assert results[0].log_prob == pytest.approx(forced_log_prob(model, source, results[0].tokens), abs=1e-3)


def test_a_wide_beam_finds_every_output_that_holds_the_terms_with_room_to_spare():
    def avoid_eos(log_probs, context):  # a likely EOS would move the deadline up
        log_probs[:, :, EOS] -= 100

    model, terms = random_model(9), [Term("a", [4, 6], [7, 6], True, True, (PROMPT, (4,)))]
    space = [list(ids) for length in (1, 2, 3) for ids in product(range(4, 9), repeat=length)]
    allowed = sorted(ids for ids in space if toy_holds(ids, terms[0]))
    (results,) = toy_search(
        model, [[5, 6]], [Constraints([], terms)], processors=(avoid_eos,), beam=900, nbest=900, max_output_length=5
    )
    assert len(allowed) == 14 and sorted(one.tokens for one in results if len(one.tokens) <= 3) == allowed


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Ice cream, ice and icecream.", ["Eiscreme", "Eis"]),
        ("ice cream cake shop", ["Eis", "Konditorei"]),
        ("The DOG's hot-dog dogs", ["Hund", "Hund"]),
        ("I won't go, but she won the T", ["gewann"]),
        ("The US helps us", ["USA"]),
        ("a bill for Bill, and a BILL", ["Rechnung", "Willi", "Rechnung"]),
        ("Cafe\u0301 o’clock, ice\xa0 cream", ["Kaffee", "Uhr", "Eiscreme"]),
        ("C++ and C, or C + +", ["Cpp"]),
        ("dog\u200b dog\xadhouse", ["Hund"]),
        ("a T\u2011shirt in the STRASSE", ["Leibchen", "Gasse"]),
        ("我的电脑坏了", ["Rechner"]),
    ],
)
def test_the_longest_match_of_whole_words_wins(translator, line, expected):
    terms = {"ice": "Eis", "ice cream": "Eiscreme", "cream cake shop": "Konditorei", "dog": "Hund", "US": "USA"}
    terms |= {"bill": "Rechnung", "Bill": "Willi", "café": "Kaffee", "o'clock": "Uhr", "C++": "Cpp", "电脑": "Rechner"}
    terms |= {"T-shirt": "Leibchen", "Straße": "Gasse", "won": "gewann"}
    assert [term.text for _, term in glossary_for(terms, translator._spec).find(line)] == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"beam": 1}, {"nbest": 4}, {"no_repeat_ngram_size": 1}, {"keep_bias": 1}, {"max_input_length": 6}],
    ids=str,
)
def test_every_hypothesis_has_its_own_sentences_terms(translator, options):
    results = list(translator.search(SOURCES, glossary=TERMS, **options))
    assert_required(TERMS, *zip(*((one.source, one.text) for ranked in results for one in ranked), strict=True))
    assert not any("Chauffeur" in best.text for best, *_ in results if "driver" not in best.source)


def test_a_term_takes_the_place_of_the_models_own_word(translator):
    lines = [line for line in SOURCES if "pounds" in line]
    outputs = translator.translate(lines, glossary={"pounds": "Franken"})
    assert outputs and all(re.search(r"Franken \w+\.$", output) and "Pfund" not in output for output in outputs)


def test_competing_tokens_start_a_terms_translation_but_not_other_sources():
    probs = {"term": [0.6, 0.3, 0.09, 0.01, 0], "a": [0.9, 0, 0, 0, 0.1], "b": [0.5, 0.5, 0, 0, 0]}
    results = CompetitorCache().lookup(
        ["term"], ("a", "b"), lambda probes: torch.tensor([probs[one] for one in probes]).log()
    )
    assert results["term"] == ([1, 2, -1, -1], pytest.approx([0.75, 0.225, 0, 0]))


def test_a_confident_competing_token_is_not_kept_beside_an_unexpected_term(translator, monkeypatch):
    lines, (own,) = (
        [line for line in SOURCES if "driver" in line],
        translator._spec.tokenizers.target.encode(["Fahrer"]),
    )
    kept = []
    for weight in (0.0, 1.0):
        competitors = Competitors([own[0], -1, -1, -1], [weight, 0, 0, 0])
        monkeypatch.setattr(
            CompetitorCache, "lookup", lambda _, probes, *__, one=competitors: dict.fromkeys(probes, one)
        )
        results = translator.search(lines, glossary={"driver": "Lenker"})
        kept.append(sum(own[0] in best.tokens for (best,) in results))
    assert kept[0] > kept[1] == 0


def test_sentences_without_a_term_get_unconstrained_search(translator, monkeypatch):
    lines, plain = [line for line in SOURCES if "driver" not in line], translator.translate(SOURCES)
    outputs = translator.translate(SOURCES, glossary={"driver": "Chauffeur"})
    assert [one == other for one, other in zip(outputs, plain, strict=True)] == [line in lines for line in SOURCES]
    monkeypatch.setitem(pools.SEARCHES, "constrained", None)
    assert translator.translate(lines, glossary={"driver": "Chauffeur"}) == translator.translate(lines)


@pytest.mark.parametrize("name", ["t5", "flan", "bart", "bart-untied", "marian", "marian-separate"])
def test_pretrained_models_that_write_nonsense_still_write_the_terms(name):
    translator = nmt.Translator.load(checkpoint(name), devices="cpu", precision="fp32")
    terms = {"driver": "Bäcker", "francs": "Euro geliehen", "The": "Der"}
    assert_required(terms, SOURCES[:8], translator.translate(SOURCES[:8], glossary=terms, max_output_length=24))


def test_a_term_keeps_accents_that_the_model_lacks_unless_another_has_its_unaccented_form():
    translator = nmt.Translator.load(checkpoint("t5"), devices="cpu", precision="fp32")
    terms = {"driver": "Ďer Bäcker", "francs": "Eůro", "The": "Ďer"}
    assert_required(terms, SOURCES[:8], translator.translate(SOURCES[:8], glossary=terms, max_output_length=24))
    with pytest.raises(nmt.UserError, match="cannot write the term 'Eůro'"):
        translator.translate(["a"], glossary={"francs": "Eůro", "euros": "Euro"})


@pytest.mark.parametrize("prefix", ["Café", "Bä", "д"])
def test_a_letter_that_is_written_in_bytes_is_not_a_word_boundary(prefix):
    translator = nmt.Translator.load(checkpoint("bart"), devices="cpu", precision="fp32")
    (results,) = translator.search(["a b"], glossary={"a": "Der"}, target_prefix=prefix, nbest=4, max_output_length=8)
    assert results and all(holds(one.text, "Der") for one in results)


def test_a_special_token_that_writes_nothing_ends_no_word():
    spec = nmt.Translator.load(checkpoint("t5"), devices="cpu", precision="fp32")._spec
    ends_word = glossary_for({"a": "Der"}, spec).masks.ends_word
    silent = [token for token in range(len(ends_word)) if spec.tokenizers.target.decode([[token]]) == [""]]
    assert [spec.target_tokens[token] for token in silent if ends_word[token]] == ["</s>", "▁"]


@pytest.mark.slow
def test_the_command_gives_two_workers_the_glossary(run, trained, tmp_path, translator):
    terms, lines = write_lines(tmp_path / "terms.csv", map(",".join, TERMS.items())), tmp_path / "in"
    options = [
        f"model={trained}",
        f"input={write_lines(lines, SOURCES)}",
        "output=out",
        "precision=fp32",
        "batch_size=4",
    ]
    run("translate", *options, f"glossary={terms}", "devices=[cpu,cpu]")
    assert (tmp_path / "out").read_text().splitlines() == translator.translate(SOURCES, glossary=TERMS, batch_size=4)


@pytest.mark.parametrize(("row", "warns"), [("driver,Chauffeur", False), ("Chauffeur,driver", True)])
def test_the_command_warns_of_a_glossary_that_never_applies(run, trained, tmp_path, caplog, row, warns):
    terms, lines = write_lines(tmp_path / "terms", [row]), write_lines(tmp_path / "in", ["The driver won."])
    run("translate", f"model={trained}", f"input={lines}", f"glossary={terms}")
    assert ("right way round" in caplog.text) == warns


def test_what_cannot_be_met_is_rejected(translator):
    with pytest.raises(nmt.UserError, match=r"line 2 needs \d+ tokens.*raise max_output_length"):
        translator.translate(["a", "doctor"], glossary=TERMS, max_output_length=3)
    with pytest.raises(nmt.UserError, match="second target"):
        translator.translate(["a"], glossary={"ice cream": "Eis", "ice  cream": "Creme"})
    with pytest.raises(nmt.UserError, match="cannot write the term '李'"):
        nmt.Translator.load(checkpoint("t5"), devices="cpu").translate(["a"], glossary={"Li": "李"})
