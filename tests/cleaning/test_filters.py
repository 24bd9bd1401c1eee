"""Each rule, on examples and against plain references."""

import random
import unicodedata
from collections import Counter

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from nmt.data.filters import language_id
from nmt.data.filters.classifier import find_threshold
from nmt.data.filters.duplicates import HashSet
from nmt.data.filters.junk import is_markup, is_mojibake
from nmt.data.filters.lexicon import FOLDS, Lexicon
from nmt.data.filters.rules import Rules
from nmt.data.filters.words import normalize, split_into_words

needs_cld2 = pytest.mark.skipif(not language_id.is_installed(), reason="pycld2 is not installed")
ENGLISH, GERMAN = "The children are playing in the garden today.", "Die Kinder spielen heute draußen im schönen Garten."
FRENCH = "Les enfants jouent aujourd'hui dans le jardin de leur grand-mère."
RUSSIAN, CHINESE = "Дети сегодня играют в саду у бабушки.", "孩子们今天在花园里玩。"


def reason(source, target, languages=("en", "de")):
    return Rules([], languages).judge([(source, target)])[0][0]


@given(st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 2**63, 2**64 - 1]) | st.integers(0, 40), max_size=12)))
def test_the_hash_set_agrees_with_a_set(blocks):
    store, seen = HashSet(), set()
    for block in blocks:
        hashes = np.array(block, np.uint64)
        assert store.contains(hashes).tolist() == [one in seen for one in block]
        assert store.add(hashes).tolist() == [one not in seen and not seen.add(one) for one in block]


@given(st.lists(st.text("aBßÉe\u0301１7 .,-中文\t\xa0😀", max_size=12)))
def test_normalizing_a_block_equals_normalizing_each_text(texts):
    def plain(text):
        folded = unicodedata.normalize("NFKC", text).casefold()
        return regex.sub(r"(?<=[0-9])([.,])(?=[0-9])|[^\p{L}\p{M}\p{N}]", r"\1", folded) or text

    assert normalize(texts) == list(map(plain, texts))


def test_words_share_a_stem_if_they_start_alike_and_each_chinese_character_is_a_word():
    words = split_into_words(["Children, child's play", "", "...", "中文abc中 PLAY"])
    assert words.rows.tolist() == [0, 0, 0, 0, 3, 3, 3, 3, 3]
    stems = words.stems.tolist()
    assert [stems.index(stem) for stem in stems] == [0, 0, 2, 3, 4, 5, 6, 4, 3]


def test_the_lexicon_finds_translations_but_no_pair_vouches_for_itself():
    rng = random.Random(0)
    numbers = [rng.sample(range(300), 5) for _ in range(2000)]
    pairs = [(" ".join(f"s{n}" for n in row), " ".join(f"t{n}" for n in row)) for row in numbers]
    pairs += [("lone", "allein")] * 20

    def words(pairs):
        return map(split_into_words, zip(*pairs, strict=True))

    lexicon = Lexicon(*words(pairs), np.array([row % FOLDS for row in range(2000)] + [0] * 20))
    asked = [("s1 s2 Zürich new", "t1 t3 Zürich neu"), ("lone", "allein"), ("lone", "allein")]
    for evidence in lexicon.evidence(*words(asked), np.array([0, 0, 1])):
        assert np.sign(evidence.found + evidence.missing).tolist() == [1, -1, 1, 0, 0, 1]


@pytest.mark.parametrize("noise", [0, 0.05, 0.5])
def test_the_threshold_follows_the_noise(noise):
    rng = np.random.default_rng(0)
    good, bad = rng.normal(0, 1, 10_000), rng.normal(5, 1, round(10_000 * noise / (1 - noise)))
    threshold = find_threshold(np.concatenate([good, bad]), rng.normal(5, 1, 3000))
    assert np.mean(good > threshold) < (0.02 if noise else 0.001)
    assert np.sum(bad > threshold) >= 0.85 * len(bad)


@pytest.mark.parametrize("distance", [0, 0.5, 1])
def test_scores_that_hardly_separate_give_no_threshold(distance):
    rng = np.random.default_rng(0)
    assert find_threshold(rng.normal(0, 1, 5000), rng.normal(distance, 1, 3000)) is None


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "cp1250", "cp1251", "mac-roman", "cp437", "koi8-r"])
@pytest.mark.parametrize("text", [GERMAN, "Er rennt über die Wiese.", "It’s here.", FRENCH, RUSSIAN, CHINESE])
def test_utf8_in_another_encoding_is_mojibake(text, encoding):
    assert is_mojibake(text.encode().decode(encoding, "replace")) and not is_mojibake(text)


@pytest.mark.parametrize("text", ["sch\ufffdn", "Ein M?dchen lacht.", "Das ist fьr dich.", r"sch\u00f6n", "a\0b"])
def test_lost_characters_are_mojibake(text):
    assert is_mojibake(text)


@pytest.mark.parametrize(
    "text", ["„Groß“ – sagte er …", "SÃO PAULO", "Ні.", "5 μm", "Was?! Wirklich??", "我用iPhone和iPad。", "a.com/b?c=d"]
)
def test_unusual_text_is_no_mojibake(text):
    assert not is_mojibake(text)


@pytest.mark.parametrize(
    "text",
    [
        '<div class="x">Welcome to our shop</div>',
        '<a href="/more">Read more</a>',
        "&lt;p&gt;Welcome to our shop",
        "Read&nbsp;more about it",
        "body { margin: 0; padding: 0 }",
        "var count = 0;",
        "$('#menu').hide();",
        '{"id": 3, "name": "shop"}',
        "https://example.com/a/b?c=d",
        "Home | About us | Contact",
        "Home » Products » Shoes",
        "*** --- ***",
    ],
)
def test_pieces_of_web_pages_are_markup(text):
    assert is_markup((text, text)) and is_markup((ENGLISH, text))


@pytest.mark.parametrize(
    "pair",
    [
        ('Press <g id="1">OK</g> now.<x id="2"/>', 'Jetzt <g id="1">OK</g> drücken.<x id="2"/>'),
        ("Press <b>OK</b>.", "Drücken Sie <b>OK</b>."),
        ("<2de> Hello {name}, you have %d mails.", "Hallo {name}, du hast %d Mails."),
        ("See https://example.com/a for more.", "Mehr steht auf https://example.com/a."),
        ("he said &quot; it &apos;s r &amp; b &quot;", "er sagte &quot; r &amp; b &quot;"),
        ("If a < b and c > d, stop; else go on.", "Wenn a < b und c > d, halt; sonst weiter."),
        ("the measures in Article 3(2);", "die Maßnahmen in Artikel 3(2);"),
        ("1,000.50", "1.000,50"),
    ],
)
def test_sentences_with_tags_and_symbols_are_no_markup(pair):
    assert not is_markup(pair)


@needs_cld2
@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (ENGLISH, GERMAN, ""),
        (ENGLISH, ENGLISH.upper(), "copy"),
        (ENGLISH, ENGLISH.replace("today", "now"), "copy"),
        ("Thank you.", "Thank you.", "copy"),
        ("Ludwig van Beethoven", "Ludwig van Beethoven", ""),
        ("2019", "2019", ""),
        ("2019", "17.4", "markup"),
        ("Tom is bilingual.", "Tom ist bilingual.", ""),
        (ENGLISH, f"<b>{GERMAN}</b>", "markup"),
        (GERMAN, ENGLISH, "language"),
        (ENGLISH, "Nobody knows where the old man has gone.", "language"),
        (ENGLISH, FRENCH, "language"),
        (RUSSIAN, GERMAN, "language"),
    ],
)
def test_a_pair_gets_its_reason(source, target, expected):
    assert reason(source, target) == expected


@needs_cld2
@pytest.mark.parametrize(
    ("text", "expected"), [("Rio de Janeiro", ""), ("Ich bin ein Mann", "copy"), ("Where is London?", "copy")]
)
def test_only_a_name_may_be_copied(text, expected):
    assert reason(text, text) == expected


def test_any_name_of_a_language_and_one_that_cld2_does_not_know():
    assert reason(ENGLISH, GERMAN, ("en", "he")) == "language"  # which CLD2 calls iw
    assert reason(ENGLISH, "孩子們今天在花園裡玩，他們很開心。", ("en", "zh")) == ""
    assert reason(ENGLISH, "De Kinner speelt vundaag buten in den Goorn.", ("en", "nds")) == ""


@needs_cld2
@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({(ENGLISH, GERMAN): 4, (ENGLISH, ENGLISH): 5}, ("en", "de")),
        ({(ENGLISH, ENGLISH): 19, (ENGLISH, GERMAN): 1}, ("en", "en")),
        ({(ENGLISH, GERMAN): 3, (ENGLISH, FRENCH): 3, (ENGLISH, RUSSIAN): 3}, ("en", None)),
        ({(ENGLISH, GERMAN): 2, (ENGLISH, ENGLISH): 8}, ("en", "de")),
        ({(ENGLISH, GERMAN): 5, (ENGLISH, ENGLISH.lower()): 6}, ("en", "de")),
        ({(ENGLISH, GERMAN): 3, (ENGLISH, ENGLISH.lower()): 7}, ("en", "en")),
        ({}, (None, None)),
    ],
)
def test_a_corpus_has_its_usual_languages(counts, expected):
    assert language_id.detect_languages(list(Counter(counts).elements())) == expected
