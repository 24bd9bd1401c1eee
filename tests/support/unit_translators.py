"""Stand-ins for a model, which translate a document's text units directly."""

import random

from nmt.documents.units import InlineCode

JUNK = ["<b>", "</i>", "&", "&amp;", "%", "%s", "%1", "{", "}", "{x}", '"', "'", "\\", "-->", "]]>", "$", "#", "~"]
JUNK += ["\n\n", "{\\an8}", "\x00", "7", "00:00:01,000 --> 00:00:02,000"]


def translate(parse, text, translator, target_lang="de"):
    document = parse(text, target_lang)
    return document.render([translator(unit) for unit in document.units])


def shown(parse, text):
    """Each unit as a string, in which | is a break, ¤ a placeholder, ° an empty code, and « » a pair."""
    signs = {"break": "|", "placeholder": "¤", "empty": "°", "open": "«", "close": "»"}
    units = parse(text, "de").units
    return ["".join(part if isinstance(part, str) else signs[part.kind] for part in unit).strip() for unit in units]


def identity(unit):
    return unit


def upper(unit):
    return [part.upper() if isinstance(part, str) else part for part in unit]


def saying(text):
    """Gives each unit this text, and then all its codes."""
    return lambda unit: [text, *(part for part in unit if isinstance(part, InlineCode))]


def backwards(unit):
    """Reverses the placeholders."""
    is_placeholder = [isinstance(part, InlineCode) and part.kind == "placeholder" for part in unit]
    placeholders = [part for part, flag in zip(unit, is_placeholder, strict=True) if flag]
    return [placeholders.pop() if flag else part for part, flag in zip(unit, is_placeholder, strict=True)]


def hostile(seed):
    """Changes every word, writes each format's special characters, and moves codes as far as InlineCode allows."""
    rng = random.Random(seed)

    def translator(unit):
        def codes(*kinds):
            return [part for part in unit if isinstance(part, InlineCode) and part.kind in kinds]

        words = [rng.choice(JUNK) + rng.choice(["", " "]) for _ in range(rng.randrange(6))] + ["Wört ", "1x"]
        free = [*words, *codes("placeholder")]
        queues = [rng.sample(free, len(free)), codes("open", "close"), codes("empty", "break")]
        order = [index for index, queue in enumerate(queues) for _ in queue]
        moved = [queues[index].pop(0) for index in rng.sample(order, len(order))]
        first, last = (part if isinstance(part, str) else "" for part in (unit[0], unit[-1]))
        return [first[: len(first) - len(first.lstrip())], *moved, last[len(last.rstrip()) :]]

    return translator
