"""Stand-in translators for HTML and Markdown, and what independent parsers make of the result."""

import random
import re
from collections import Counter

import cmarkgfm
import html5lib
from cmarkgfm.cmark import Options

from nmt.documents.units import InlineCode

HOSTILE = [
    *["<b>", "</p>", "<!--", "&", "&amp;", "*", "**x**", "_", "_x_", "[", "]", "[x](y)", "[^1]", "`", "|", "#", '"'],
    *["'", "1.", "2)", "-", "+", ">", "===", "---", "~~x~~", "~", "\\", "!", "(", ")", ":", "$x$", "{{", "é", "\n\n"],
]
WORD = re.compile(r"[^\W\d_]+")


def translate(parse, text, translator):
    document = parse(text, "de")
    return document.render([translator(unit) for unit in document.units])


def shout(unit):
    return [part.upper() if isinstance(part, str) else part for part in unit]


def outline(unit):
    """A unit as one string: each pair's own markup, {placeholder}, ° for an empty code and ¶ for a break."""
    marks = {"open": "{}", "close": "{}", "placeholder": "{{{}}}", "empty": "°", "break": "¶"}
    return "".join(part if isinstance(part, str) else marks[part.kind].format(part.markup) for part in unit)


class Hostile:
    """Changes every word, writes markup, and moves codes as far as InlineCode allows. It counts what it writes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.written = Counter()

    def __call__(self, unit):
        stack = [[]]
        for part in unit:
            if isinstance(part, str):
                stack[-1] += [[self.word(word)] for word in part.split()]
            elif part.kind == "open":
                stack.append([[part]])
            elif part.kind == "close":
                opening, *children = stack.pop()
                stack[-1].append([*opening, *self.shuffle(children), part])
            else:
                stack[-1].append([part])
        ordered = iter([part for part in unit if self.keeps_order(part)])
        return [next(ordered) if self.keeps_order(part) else part for part in self.shuffle(stack[0])]

    @staticmethod
    def keeps_order(part):
        return isinstance(part, InlineCode) and part.kind in ("empty", "break")

    def word(self, word):
        new = "zq" + "".join(WORD.findall(word))[::-1]
        if self.random.random() < 0.3:
            new = self.random.choice(["{} {}", "{1} {0}", "{}{}", "{1}{0}"]).format(new, self.random.choice(HOSTILE))
        self.written.update("".join(new.split()))
        return new

    def shuffle(self, items):
        self.random.shuffle(items)
        parts = []
        for item in items:
            beside_break = any(getattr(part, "kind", "") == "break" for part in [*parts[-1:], item[0]])
            parts += [" "] * (bool(parts) and not beside_break and self.random.random() < 0.9) + item
        return parts


def github_html(markdown):
    options = Options.CMARK_OPT_UNSAFE | Options.CMARK_OPT_FOOTNOTES
    return cmarkgfm.markdown_to_html_with_extensions(markdown, options, ["table", "strikethrough", "tasklist"])


INLINE = (
    "a abbr acronym b big br button cite code del dfn em font i img input ins kbd label mark q s samp small span "
    "strong sub sup svg time tt u var wbr"
)


def structure(page):
    """What translation must keep, by html5lib: the blocks in order, all elements and attributes, and all code."""
    blocks, elements = [], Counter()
    for element in html5lib.parse(page, namespaceHTMLElements=False).iter():
        tag = element.tag if isinstance(element.tag, str) else "#comment"
        attributes = sorted((str(key), "" if key in ("alt", "title") else value) for key, value in element.items())
        kept = tag in ("#comment", "code", "pre", "script", "style", "textarea", "kbd")
        elements[tag, str(attributes), "".join(element.itertext()) if kept else ""] += 1
        if tag.isalnum() and tag not in INLINE.split():
            blocks.append(tag)
    return blocks, elements


def characters(page):
    """The characters that a reader sees, other than white space."""
    root = html5lib.parse(page, namespaceHTMLElements=False)
    texts = [*root.itertext(), *(element.get(key, "") for element in root.iter() for key in ("alt", "title"))]
    return Counter("".join("".join(texts).split()))


def assert_survives_hostile_translation(parse, text, seed, to_html=str):
    """The structure stays, and a reader sees exactly the characters that the translator wrote."""
    hostile, document = Hostile(seed), parse(text, None)
    before, after = to_html(text), to_html(document.render([hostile(unit) for unit in document.units]))
    assert structure(after) == structure(before)
    source = "".join(part for unit in document.units for part in unit if isinstance(part, str))
    assert characters(after) == characters(before) - Counter("".join(source.split())) + hostile.written
