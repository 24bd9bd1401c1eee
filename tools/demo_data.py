"""Generate English-German pairs with amounts, dates and times spelt out: train.tsv, and unseen test.en and test.de.

There is something to learn in them. German says the units before the tens, puts the day before the month and the
participle last, and calls half past three "halb vier".
"""

import argparse
import random
from pathlib import Path

Pair = tuple[str, str]


def _words(english: str, german: str) -> list[Pair]:
    return list(zip(english.split(","), german.split(","), strict=True))


SMALL = _words(
    ",one,two,three,four,five,six,seven,eight,nine,ten,eleven,twelve,thirteen,fourteen,fifteen,sixteen,seventeen,"
    "eighteen,nineteen",
    ",eins,zwei,drei,vier,fünf,sechs,sieben,acht,neun,zehn,elf,zwölf,dreizehn,vierzehn,fünfzehn,sechzehn,siebzehn,"
    "achtzehn,neunzehn",
)
TENS = _words(
    ",,twenty,thirty,forty,fifty,sixty,seventy,eighty,ninety",
    ",,zwanzig,dreißig,vierzig,fünfzig,sechzig,siebzig,achtzig,neunzig",
)
MONTHS = _words(
    "January,February,March,April,May,June,July,August,September,October,November,December",
    "Januar,Februar,März,April,Mai,Juni,Juli,August,September,Oktober,November,Dezember",
)
CURRENCIES = _words("euros,dollars,pounds,francs", "Euro,Dollar,Pfund,Franken")
PEOPLE = _words(
    "The baker,The teacher,My neighbour,Our doctor,The driver",
    "Der Bäcker,Die Lehrerin,Mein Nachbar,Unsere Ärztin,Der Fahrer",
)
VERBS = _words("paid,won,lost,borrowed,donated", "bezahlt,gewonnen,verloren,geliehen,gespendet")
ODD_ORDINALS_EN = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth"}
ODD_ORDINALS_EN |= {"nine": "ninth", "twelve": "twelfth", "twenty": "twentieth", "thirty": "thirtieth"}
ODD_ORDINALS_DE = {1: "ersten", 3: "dritten", 7: "siebten", 8: "achten"}


def number(value: int) -> Pair:
    """1 to 999."""
    if value < 20:
        return SMALL[value]
    if value < 100:
        (tens_en, tens_de), (unit_en, unit_de) = TENS[value // 10], SMALL[value % 10]
        if not unit_en:
            return tens_en, tens_de
        return f"{tens_en}-{unit_en}", f"{unit_de.replace('eins', 'ein')}und{tens_de}"
    (hundreds_en, hundreds_de), (rest_en, rest_de) = SMALL[value // 100], number(value % 100)
    english = f"{hundreds_en} hundred and {rest_en}".removesuffix(" and ")
    return english, f"{hundreds_de.replace('eins', 'ein')}hundert{rest_de}"


def date(rng: random.Random) -> Pair:
    day, (month_en, month_de) = rng.randint(1, 30), rng.choice(MONTHS)
    english, german = number(day)
    tens, hyphen, last = english.rpartition("-")
    english = tens + hyphen + ODD_ORDINALS_EN.get(last, last + "th")
    german = ODD_ORDINALS_DE.get(day, german + ("ten" if day < 20 else "sten"))
    return f"on {month_en} the {english}", f"am {german} {month_de}"


def time(rng: random.Random) -> Pair:
    hour = rng.randint(1, 12)
    english, german = number(hour)
    return rng.choice(
        [
            (f"at {english} o'clock", f"um {german.replace('eins', 'ein')} Uhr"),
            (f"at a quarter past {english}", f"um Viertel nach {german}"),
            (f"at half past {english}", f"um halb {number(hour % 12 + 1)[1]}"),
            (f"at a quarter to {english}", f"um Viertel vor {german}"),
        ]
    )


def sentence(rng: random.Random) -> Pair:
    person, verb, currency = rng.choice(PEOPLE), rng.choice(VERBS), rng.choice(CURRENCIES)
    amount = number(rng.randint(2, rng.choice([99, 999])))
    when = [phrase(rng) for phrase in rng.choice([[date], [time], [date, time]])]
    when_en, when_de = (" ".join(side) for side in zip(*when, strict=True))
    return (
        f"{person[0]} {verb[0]} {amount[0]} {currency[0]} {when_en}.",
        f"{person[1]} hat {when_de} {amount[1]} {currency[1]} {verb[1]}.",
    )


def distinct_pairs(count: int, seed: int = 0) -> list[Pair]:
    rng = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        pairs.update([sentence(rng)])
    return list(pairs.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    pairs = distinct_pairs(30_500)
    test, train = pairs[:500], pairs[500:]
    (folder / "train.tsv").write_text("".join(f"{en}\t{de}\n" for en, de in train), encoding="utf-8")
    (folder / "test.en").write_text("".join(f"{en}\n" for en, _ in test), encoding="utf-8")
    (folder / "test.de").write_text("".join(f"{de}\n" for _, de in test), encoding="utf-8")


if __name__ == "__main__":
    main()
