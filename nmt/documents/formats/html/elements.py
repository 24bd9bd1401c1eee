"""The tokens of HTML and Markdown, and how their elements nest: which tags pair up, and what is to be translated."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal[
    "text",
    "space",
    "wrap",  # a line ending that only wraps the source
    "br",
    "block",  # whatever ends a text unit
    "start",  # ElementStack turns each start and end tag into one of the other kinds
    "end",
    "open",
    "close",
    "placeholder",
    "empty",
]


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


ENDS_PARAGRAPH = _names(
    "address article aside blockquote center dd details dialog dir div dl dt fieldset figcaption figure footer form "
    "h1 h2 h3 h4 h5 h6 header hgroup hr li listing main menu nav ol p pre search section summary table ul xmp"
)
MARKDOWN_BLOCK = "#block"
BLOCKS = ENDS_PARAGRAPH | _names(
    "audio body canvas caption colgroup datalist frameset head html legend map noframes noscript object optgroup "
    f"option select tbody td template tfoot th thead tr video {MARKDOWN_BLOCK}"
)
VOID: dict[str, Kind] = {
    **dict.fromkeys(_names("img input embed"), "placeholder"),
    **dict.fromkeys(_names("area base col frame link meta param source track wbr"), "empty"),
    "br": "br",
    "hr": "block",
}
VERBATIM = _names("code kbd samp var tt svg math pre listing xmp script style textarea iframe")
MARKDOWN_LINK = "[]"
LINKS = _names(f"a button label {MARKDOWN_LINK}")

# Omitted end tags: the elements that a start tag ends, and those that shield them.
IMPLIED_ENDS = {
    name: (_names(ended), _names(shields))
    for names, ended, shields in [
        ("li", "li", "ul ol menu"),
        ("dt dd", "dt dd", "dl"),
        ("td th", "td th caption colgroup", "table"),
        ("tr", "tr td th caption colgroup", "table"),
        ("thead tbody tfoot", "thead tbody tfoot tr td th caption colgroup", "table"),
        ("option", "option", "select"),
        ("optgroup", "optgroup option", "select"),
        ("body", "head", ""),
        ("a", "a", "td th"),
    ]
    for name in names.split()
}
PARAGRAPH_END = _names("p"), _names("button object template")
WORD = re.compile(r"[^\W_]")


@dataclass(slots=True)
class Token:
    kind: Kind
    start: int
    end: int
    name: str = ""  # of the element
    text: str = ""  # with no escapes, and with white space collapsed
    translate: bool | None = None  # None inherits
    attributes: tuple["Run", ...] = ()  # those that are translated, such as alt
    length: int = 1  # of an element that is one placeholder or empty code, in tokens
    markup: str = ""  # to write: the source, with its attributes translated
    closing: bool = False  # ends Markdown's emphasis or link, whatever kind it becomes
    label: str = ""  # of the shortcut or collapsed reference link that it ends


class Run(NamedTuple):
    """Tokens that cover a part of the file with no gaps, and have one way of escaping text."""

    tokens: list[Token]
    write: Callable[[list[str | Token]], str]


class _Element(NamedTuple):
    name: str
    translate: bool
    position: int  # of the start tag, in its run
    counts: tuple[int, int, int, int]  # of blocks, texts, words and placeholders before it, to tell what it holds


class ElementStack:
    """A browser's stack of open elements. It outlives a run, since HTML in Markdown can enclose many paragraphs."""

    def __init__(self) -> None:
        self._elements: list[_Element] = []
        self._depths: defaultdict[str, list[int]] = defaultdict(list)  # by name, so that no look-up walks the stack
        self._translate = True
        self._blocks = self._texts = self._words = self._placeholders = 0

    def resolve(self, tokens: list[Token]) -> None:
        """Give each token its final kind, and drop the attributes that are not to be translated."""
        self._blocks += 1
        for position, token in enumerate(tokens):
            if token.kind == "start" and (token.name in IMPLIED_ENDS or token.name in ENDS_PARAGRAPH):
                self._end_implied(token.name)
            if not (self._translate if token.translate is None else token.translate):
                token.attributes = ()
            if token.kind == "start":
                self._start(token, position)
                continue
            if token.kind == "end":
                self._end(tokens, position)
            elif token.kind == "text" and not self._translate:
                token.kind = "placeholder"

            if token.kind == "placeholder":
                self._placeholders += 1
            elif token.kind == "block":
                self._blocks += 1
            elif self._translate and token.kind in ("text", "space", "wrap", "br"):
                self._texts += 1
                self._words += token.kind == "text" and WORD.search(token.text) is not None

    def _start(self, token: Token, position: int) -> None:
        name = token.name
        if name in VOID:
            token.kind = VOID[name]
            self._placeholders += token.kind == "placeholder"
            self._blocks += token.kind == "block"
            self._texts += token.kind == "br" and self._translate
            return
        outer = self._translate
        if token.translate is not None:
            self._translate = token.translate
        elif name in VERBATIM:
            self._translate = False
        counts = self._blocks, self._texts, self._words, self._placeholders
        self._depths[name].append(len(self._elements))
        self._elements.append(_Element(name, self._translate, position, counts))
        # Until its end tag comes. Words must not move across a lone tag that turns translation on or off.
        token.kind = "block" if name in BLOCKS or outer != self._translate else "empty"
        self._blocks += name in BLOCKS or (self._translate and not outer)  # so the text around it stays in place

    def _end(self, tokens: list[Token], position: int) -> None:
        token = tokens[position]
        token.kind = "block" if token.name in BLOCKS else "br" if token.name == "br" else "empty"
        if (depth := self._depth(token.name)) < 0:
            return
        element, misnested, inner = self._elements[depth], depth < len(self._elements) - 1, self._translate
        self._pop_to(depth)
        blocks, texts, words, placeholders = element.counts
        if token.kind == "block" or blocks != self._blocks or misnested:
            if inner != self._translate:
                token.kind = "block"
            return
        start, token.kind = tokens[element.position], "close"
        # With nothing to translate in it, the whole element is one code. So is a link such as `¶` or `#`.
        if self._texts == texts or (self._words == words and token.name in LINKS):
            visible = self._placeholders > placeholders or self._texts > texts or token.name in ("svg", "textarea")
            start.kind = "placeholder" if visible else "empty"
            start.length = position + 1 - element.position
            self._texts, self._placeholders = texts, placeholders + visible
        else:
            start.kind = "open"

    def _end_implied(self, name: str) -> None:
        for rule in IMPLIED_ENDS.get(name), PARAGRAPH_END if name in ENDS_PARAGRAPH else None:
            if rule:
                shield = max(map(self._depth, rule[1]), default=-1)
                if depths := [depth for depth in map(self._depth, rule[0]) if depth > shield]:
                    self._pop_to(min(depths))

    def _depth(self, name: str) -> int:
        depths = self._depths.get(name)
        return depths[-1] if depths else -1

    def _pop_to(self, depth: int) -> None:
        while len(self._elements) > depth:
            self._depths[self._elements.pop().name].pop()
        self._translate = self._elements[-1].translate if self._elements else True
