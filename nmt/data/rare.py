"""Characters that a corpus may lack. A corrector that has met none loses its place at the first accent or emoji."""

import random

_BLOCKS = (
    range(0x21, 0x7F),  # ASCII
    range(0xA0, 0x180),  # accents and signs
    range(0x180, 0xF00),  # other alphabets
    range(0x2000, 0x2028),  # spaces, dashes and quotes
    range(0x2030, 0x2C00),  # symbols
    range(0x3000, 0xD7A4),  # Chinese, Japanese and Korean
    range(0x1F300, 0x1FAFF),  # emoji
)


def with_rare_characters(source: str, target: str, rng: random.Random) -> tuple[str, str]:
    """Put the same few in or beside one word of both texts, if they have a word whose place is certain."""
    sides = source.split(" "), target.split(" ")
    shared = [word for word in sides[1] if word and all(words.count(word) == 1 for words in sides)]
    if not shared:
        return source, target
    word = rng.choice(shared)
    rare = "".join(map(chr, rng.choices(rng.choice(_BLOCKS), k=rng.choice((1, 1, 1, 2, 4)))))
    cut = rng.randint(0, len(word))
    changed = rng.choice((f"{word} {rare}", f"{rare} {word}", word[:cut] + rare + word[cut:], rare + word + rare))
    for words in sides:
        words[words.index(word)] = changed
    return " ".join(sides[0]).strip(), " ".join(sides[1]).strip()
