"""Matching glossary terms, and putting them in place of the model's words."""

import random
import re

import numpy as np
import pytest
from helpers import UNSEEN, write_lines
from pretrained import checkpoint, pytestmark, t5_small  # noqa: F401
from scripted import Scripted

import nmt
from nmt.decode.alignment import attention
from nmt.decode.glossary.matching import Glossary, TermMatch
from nmt.decode.glossary.replacement import apply_placements, place_terms
from nmt.io.glossary import glossary_from_mapping
from nmt.text.word_alignment import TokenAttention, WordAlignment

SOURCES = [source for source, _ in UNSEEN[:24]]
TERMS = {"driver": "Chauffeur", "doctor": "Frau Dr. Öz", "francs": "CHF", "lost": "verloren", "a quarter": "15 min"}


@pytest.fixture(scope="module")
def t5():
    with nmt.Translator.load(t5_small(), devices="cpu", precision="fp32") as translator:
        yield lambda line, terms, **options: translator.translate([line], glossary=terms, target_lang="de", **options)[
            0
        ]


def find(terms, line, language=None):
    return Glossary(glossary_from_mapping(terms), language).find(line)


def holds(text, term):
    """As whole words, and with a capital only at the start of a sentence."""
    capitalized = r"(?:^|[.!?] )\W*" + re.escape(term[0].upper() + term[1:])
    return re.search(rf"(?:(?<![^\W_]){re.escape(term)}|{capitalized})(?![^\W_])", text) is not None


def assert_required(terms, sources, outputs):
    pairs = zip(sources, outputs, strict=True)
    required = [(terms[word], output) for source, output in pairs for word in terms if holds(source, word)]
    assert required and [pair for pair in required if not holds(pair[1], pair[0])] == []


def replaced(source, target, links, terms):
    """The target with the terms. `|` splits a word into tokens, and `links` has each target token's source token."""
    tokens = [re.findall(r" ?[^ |.]+|\.", text) for text in (source, target)]
    weights = np.full((len(tokens[1]), len(tokens[0])), 1e-3)
    weights[range(len(links)), links] = 1
    source, target = source.replace("|", ""), target.replace("|", "")
    alignment = WordAlignment(source, target, TokenAttention(*tokens, weights))
    return apply_placements(target, place_terms(find(terms, source), alignment, []))[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Ice cream, ice and icecream.", ["Eiscreme", "Eis"]),
        ("ice cream cake shop", ["Eis", "Konditorei"]),
        ("The DOG's hot-dog dogma", ["Hund", "Hund"]),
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
def test_the_longest_match_of_whole_words_wins(line, expected):
    terms = {"ice": "Eis", "ice cream": "Eiscreme", "cream cake shop": "Konditorei", "dog": "Hund", "US": "USA"}
    terms |= {"bill": "Rechnung", "Bill": "Willi", "café": "Kaffee", "o'clock": "Uhr", "C++": "Cpp", "电脑": "Rechner"}
    terms |= {"T-shirt": "Leibchen", "Straße": "Gasse", "won": "gewann"}
    assert [term.target for term in find(terms, line)] == expected


@pytest.mark.parametrize(
    ("terms", "line", "expected"),
    [
        ({"invoice": "Faktura"}, "The invoices, and an Invoice", ["invoices", "Invoice"]),
        ({"child": "Kind", "policy": "Regel"}, "Children have policies", ["Children", "policies"]),
        ({"webhook": "Haken", "API": "API"}, "webhooks, APIs and apis", ["webhooks", "APIs"]),
        ({"log in": "anmelden"}, "She logged in, and is logging in", ["logged in", "logging in"]),
        ({"file": "Dokument"}, "He filed the files", ["files"]),
        ({"build": "bauen", "see": "sehen"}, "A building, a saw and a built house", ["built"]),
        ({"file": "Dokument"}, "<b>file</b><a>https://a.com/x</a>, fi<wbr>le", ["file", "fi<wbr>le"]),
        ({"apples": "Äpfel"}, "One apple", []),
        ({"universe": "All", "new": "neu", "it": "es"}, "Its university news", []),
        ({"ice cream": "Eis"}, "An <b>ice</b> cream <a title='ice cream'>here</a>", ["ice</b> cream"]),
    ],
)
def test_an_inflected_form_matches_and_another_word_does_not(terms, line, expected):
    assert [line[term.start : term.end] for term in find(terms, line)] == expected


def test_a_listed_form_wins_over_an_inflection():
    assert find({"dog": "Hund", "dogs": "Köter"}, "dog dogs") == [TermMatch(0, 3, "Hund"), TermMatch(4, 8, "Köter")]


@pytest.mark.parametrize(
    ("language", "term", "line"),
    [("de", "Rechnung", "Rechnungen"), ("fr", "cheval blanc", "chevaux blancs"), ("ru", "книга", "книгами")],
)
def test_other_languages_match_by_their_stems(language, term, line):
    assert find({term: "x"}, line, language) == [TermMatch(0, len(line), "x", True)] and not find(
        {term: "x"}, line, "zu"
    )


@pytest.mark.parametrize(
    ("source", "target", "links", "terms", "expected"),
    [
        ("He saw dogs.", "Hunde sah er.", [2, 1, 0, 3], {"dogs": "Köter"}, "Köter sah er."),
        ("Delete it.", "Löschen Sie es.", [0, 0, 1, 2], {"delete": "entfernen"}, "Entfernen Sie es."),
        ("Phones ring.", "Handys läuten.", [0, 1, 2], {"phones": "iPhones"}, "iPhones läuten."),
        ("a potato", "une pomme de terre", [0, 1, 1, 1], {"potato": "patate"}, "une patate"),
        ("the subway", "die U|-|Bahn", [0, 1, 1, 1], {"subway": "Metro"}, "die Metro"),
        ("the file name", "der Datei|name", [0, 1, 2], {"file": "Akte"}, "der Akte-Name"),
        ("the file name", "der Datei|name", [0, 1, 2], {"name": "Titel"}, "der Datei-Titel"),
        ("the file name", "der Datei|name", [0, 1, 2], {"file": "Akte", "name": "Titel"}, "der Akte-Titel"),
        ("the file name", "der Dateiname", [0, 2], {"name": "Name"}, "der Datei-Name"),
        ("call AT|&|T now", "ruf AT|&|T an", [0, 1, 2, 3, 4], {"AT&T": "Telekom"}, "ruf Telekom an"),
        ("use C|++ now", "nutze C|++ nun", [0, 1, 2, 3], {"C++": "CPP"}, "nutze CPP nun"),
        ("at 20|°|C", "bei 20|°|C", [0, 1, 2, 3], {"°C": "Grad"}, "bei 20 Grad"),
        ("you & me", "du & ich", [0, 1, 2], {"&": "und"}, "du und ich"),
        ("it ships goods", "es liefert Waren", [0, 1, 2], {"ship": "Boot"}, "es liefert Waren"),
        ("two ships sank", "zwei Schiffe sanken", [0, 1, 2], {"ship": "Boot"}, "zwei Boot sanken"),
        ("an in|/|out error", "ein Ein|-/|Aus|fehler", [0, 1, 2, 3, 4], {"in/out": "E/A"}, "ein E/A-Fehler"),
        ("two men ran", "zwei Männer liefen", [0, 1, 2], {"man": "Mann"}, "zwei Männer liefen"),
        ("file or document", "Datei oder Akte", [0, 1, 2], {"file": "Akte"}, "Akte oder Akte"),
        ("dog eats dog", "Hund frisst Hund", [0, 1, 2], {"dog": "Köter"}, "Köter frisst Köter"),
        ("my computer broke", "我的|电脑|坏了", [0, 1, 2], {"computer": "计算机"}, "我的计算机坏了"),
    ],
)
def test_a_term_replaces_the_aligned_words_and_no_others(source, target, links, terms, expected):
    assert replaced(source, target, links, terms) == expected


def test_a_term_may_be_a_part_of_a_masked_span(trained):
    assert Scripted(trained)("Go to 北京 上海 now", glossary={"北京": "Peking"}).text == "Go to Peking 上海 now"


def test_a_term_that_the_model_left_out_is_inserted_with_a_warning(trained):
    best = Scripted(trained)("Ask {x} about dogs", lambda _: "X1", glossary={"dogs": "Hunde"})
    assert sorted(best.text.split()) == ["Hunde", "{x}"] and best.warnings == ("term_inserted",)


@pytest.mark.parametrize("seed", range(10))
def test_whatever_the_model_writes_each_term_and_span_is_there_as_often_as_in_the_source(trained, seed):
    rng, scripted = random.Random(seed), Scripted(trained)
    terms = {"dog": "Köter", "cat": "Mieze Katze", "C++": "C--", "%s": "%S"}
    for _ in range(15):
        words = rng.choices(
            [*terms, "the", "runs", "{x}", "<b>dog</b>", "www.dog.org", ",", "a-b"], k=rng.randint(1, 8)
        )
        output = " ".join(rng.choices(["Köter", "X1", "X2", "der", "a-b", ".", "läuft", "„Mieze"], k=rng.randint(1, 7)))
        text = scripted("so " + " so ".join(words), lambda _, output=output: output, glossary=terms).text
        plain = re.sub("</?b>", "", text)
        assert text.count("<b>") == words.count("<b>dog</b>") == text.count("</b>"), (words, output, text)
        assert all(plain.count(span) == words.count(span) for span in ("{x}", "www.dog.org")), (words, output, text)
        for term, target in terms.items():
            needed = words.count(term) + words.count(f"<b>{term}</b>")
            assert len(re.findall(rf"(?<!\w){re.escape(target)}(?!\w)", plain)) >= needed, (words, output, text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "terms", "expected"),
    [
        ("The invoices are late.", {"invoice": "Faktura"}, r"Die Faktura\w* sind \w+\."),
        ("Open Tickets", {"ticket": "Vorgang"}, r"(?!.*Ticket).* Vorgang\w*"),
        ("Open the files.", {"file": "Dokument"}, r".* die Dokumente\."),
        ("The file is too large.", {"file": "Dokument"}, r"Das Dokument ist zu groß\."),
        ("Delete the file.", {"delete": "entfernen"}, r"Entfernen Sie die Datei\."),
        ("The file was deleted.", {"delete": "entfernen"}, r"Die Datei wurde entfernt\."),
        ("Apples are good, so eat an apple.", {"apples": "Äpfel"}, r"Äpfel sind gut, .* einen Apfel\."),
        ("Send the <b>invoice</b> today.", {"invoice": "Faktura"}, r"(?!.*Rechnung).* <b>Faktura</b>.*"),
    ],
)
def test_t5_puts_a_term_in_place_of_its_own_word_and_in_the_right_form(t5, line, terms, expected):
    assert re.fullmatch(expected, t5(line, terms))


@pytest.mark.slow
def test_agreement_writes_no_suppressed_word(t5):
    assert t5("The file is too large.", {"file": "Dokument"}, suppress_words=["das"]).split()[0] != "Das"


def test_an_invisible_character_does_not_move_a_term_to_another_sentence(translator):
    first, second = (next(line for line in SOURCES if ("driver" in line) == has) for has in (True, False))
    line = f"{second[:3]}{chr(0x200B) * 200}{second[3:]} {first} {second}"
    plain, with_term = (translator.translate([one], glossary={"driver": "Chauffeur"})[0] for one in (second, first))
    assert translator.translate([line], glossary={"driver": "Chauffeur"}) == [f"{plain} {with_term} {plain}"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beam": 1},
        {"nbest": 4},
        {"no_repeat_ngram_size": 1},
        {"keep_bias": 1},
        {"max_input_length": 6},
        {"sample": True, "nbest": 3},
        {"draft": "source"},
        {"raw": True},
        {"max_output_length": 2},
    ],
    ids=str,
)
def test_every_hypothesis_has_its_own_sentences_terms(translator, options):
    results = list(translator.search(SOURCES, glossary=TERMS, **options))
    assert_required(TERMS, *zip(*((one.source, one.text) for ranked in results for one in ranked), strict=True))
    assert not any("Chauffeur" in best.text for best, *_ in results if "driver" not in best.source)


def test_only_the_terms_own_place_changes(translator):
    expected = [output.replace("Pfund", "Taler") for output in translator.translate(SOURCES)]
    assert translator.translate(SOURCES, glossary={"pounds": "Taler"}) == expected != translator.translate(SOURCES)


def test_occlusion_finds_the_word_in_a_model_that_shows_no_attention(translator, monkeypatch):
    monkeypatch.setattr(attention, "_cross_attention", lambda *_: [])
    monkeypatch.setattr(attention, "shifted_layers", lambda *_: [])
    lines = [line for line, _ in UNSEEN if "borrowed" in line]  # German has the verb last, so position is no guide
    expected = [output.replace("geliehen", "geborgt") for output in translator.translate(lines)]
    assert translator.translate(lines, glossary={"borrowed": "geborgt"}) == expected != []


def test_a_target_prefix_stays_as_it_is(translator):
    line = next(line for line in SOURCES if line.startswith("The driver"))
    (output,) = translator.translate([line], glossary={"driver": "Chauffeur"}, target_prefix="Der Fahrer")
    assert output.startswith("Der Fahrer") and holds(output, "Chauffeur")


@pytest.mark.parametrize("name", ["t5", "flan", "bart", "bart-untied", "marian", "marian-separate"])
def test_pretrained_models_that_write_nonsense_still_write_the_terms(name):
    translator = nmt.Translator.load(checkpoint(name), devices="cpu", precision="fp32")
    terms = {"driver": "Bäcker", "francs": "Euro geliehen", "The": "Der"}
    assert_required(terms, SOURCES[:8], translator.translate(SOURCES[:8], glossary=terms, max_output_length=24))


def test_a_term_may_have_characters_that_the_vocabulary_lacks():
    translator = nmt.Translator.load(checkpoint("t5"), devices="cpu", precision="fp32")
    terms = {"driver": "Ďer Bäcker", "francs": "Eůro", "The": "Ωμέγα"}
    assert_required(terms, SOURCES[:8], translator.translate(SOURCES[:8], glossary=terms, max_output_length=24))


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


def test_a_term_with_two_targets_is_rejected(translator):
    with pytest.raises(nmt.UserError, match="second target"):
        translator.translate(["a"], glossary={"ice cream": "Eis", "ice  cream": "Creme"})
