"""Writes a translated paragraph, heading or table cell as Markdown, with no more escapes than it needs."""

import re
from typing import Literal

from markdown_it.common.html_blocks import block_names
from markdown_it.common.utils import normalizeReference
from markdown_it.utils import EnvType

from nmt.documents.formats.html.elements import MARKDOWN_LINK, Token
from nmt.documents.formats.markdown.inline import EMPHASIS, PARSER

Context = Literal["paragraph", "heading", "cell", "alt"]
Parts = list[str | Token]

TAGS = {"*": "em", "**": "strong", "~~": "del"}
NEW_LINE = re.compile(r"(?:\r\n?|\n)[ \t>]*")  # with the marks of the quotes and lists around it
EDGE_SPACE = re.compile(r"(^ | $)")
AFTER_URL = re.compile(r"[?!.,:;)'\"]*(?:\s|$)")
EXTENDS_EMAIL = re.compile(r"[\w@-]|\.\w")
MAY_BE_MATH = re.compile(r"\S\$(?!\d)")
TAG = re.compile(r"</?[a-zA-Z][a-zA-Z0-9-]*[\s/>]")
BR = Token("br", 0, 0, "br", markup="<br>")

# Each match starts at a character that gets a backslash, except that STARTS_BLOCK's ends before it.
INLINE = re.compile(
    r"`|\\(?![^\W_]| \S)|<(?! )|&(?=#?\w+;)"
    r"|(?<! )\*|\*(?! )|(?<![^\W_])(?<! )_|(?<! )_(?![^\W_])|(?<= )_(?! )"  # not between spaces, nor _ within a word
    r"|(?<=[*_])~|~(?=[*_])"  # GitHub looks past a tilde to tell whether a delimiter counts
    r"|(?<=\{)[{%#]|(?<=\$)\{|\{(?=[{%#])|!(?=\[)|(?<=\])[(:]|:(?=//)|(?<=\bwww)\."
)
STARTS_BLOCK = re.compile(r"(?:\d{1,9}(?=[.)](?:\s|$))|(?=#{1,6}(?:\s|$)|>|[-+*](?:\s|$)|[-=|: ]+$|:::|!!!|\?\?\?))")
ENDS_HEADING = re.compile(r"(?:^|(?<= ))#(?=#*$)")
BRACKETS = re.compile(r"(?<![\]!])\[(?![\^!]|[ xX]\])([^\[\]]*)\](?![(\[:])|[\[\]]")
STARTS_HTML_BLOCK = re.compile(rf"<[!?]|</?(?:{'|'.join(block_names)}|pre|script|style|textarea)(?![\w-])", re.I)


def write(context: Context, env: EnvType, parts: Parts) -> str:
    parts = _separate(_tidy_lines(_hug_words([part for part in parts if _markup(part)]), context))
    texts = _escape(parts, context, env)
    _label_links(parts, texts)
    emphasis = {index: part for index, part in enumerate(parts) if isinstance(part, Token) and part.name in TAGS}
    # Whether a delimiter counts depends on its neighbours, so ask the parser. `*` works within a word, tags anywhere.
    for as_tags in False, True:
        if not emphasis or _emphasis("".join(texts), env) == [
            (token.name, token.closing) for token in emphasis.values()
        ]:
            break
        for index, token in emphasis.items():
            tag = "" if context == "alt" else f"<{'/' * token.closing}{TAGS[token.name]}>"  # alt text is shown plain
            texts[index] = tag if as_tags else token.name
    return "".join(texts)


def _emphasis(text: str, env: EnvType) -> list[tuple[str, bool]]:
    nodes = PARSER.inline.parse(NEW_LINE.sub("\n", text), PARSER, env, [])
    return [(EMPHASIS[node.tag], node.nesting < 0) for node in nodes if node.tag in EMPHASIS]


def _markup(part: str | Token) -> str:
    return part if isinstance(part, str) else part.markup


def _is_space(part: str | Token) -> bool:
    return part == " " if isinstance(part, str) else part.kind in ("space", "wrap")


def _ends_line(part: str | Token) -> bool:
    return isinstance(part, Token) and part.name in ("#wrap", "#br")


def _is_emphasis(part: str | Token, *, closing: bool) -> bool:
    return isinstance(part, Token) and part.name in TAGS and part.closing == closing


def _hug_words(parts: Parts) -> Parts:
    """Move white space out of the edges of emphasis, where it would stop a delimiter from counting."""
    result: Parts = []
    for whole in parts:
        for part in filter(None, EDGE_SPACE.split(whole)) if isinstance(whole, str) else [whole]:
            index = len(result)
            while index and _is_space(part) and _is_emphasis(result[index - 1], closing=False):
                index -= 1
            while index and _is_emphasis(part, closing=True) and _is_space(result[index - 1]):
                index -= 1
            result.insert(index, part)
    return result


def _tidy_lines(parts: Parts, context: Context) -> Parts:
    """Leave no line blank, and start none with a tag that would start an HTML block."""
    result: Parts = []
    for part in parts:
        starts_line = not result or _ends_line(result[-1])
        if starts_line and _is_space(part):
            continue
        if _ends_line(part):
            while result and _is_space(result[-1]) and not _ends_line(result[-1]):
                result.pop()
            if not result or _ends_line(result[-1]):
                part = "" if _is_space(part) else BR
        elif (
            starts_line and isinstance(part, Token) and context == "paragraph" and STARTS_HTML_BLOCK.match(part.markup)
        ):
            if result:
                result[-1] = _on_same_line(result[-1])
            else:
                result.append(Token("empty", 0, 0, markup="<wbr>"))
        if part:
            result.append(part)
    while result and _is_space(result[-1]):
        result.pop()
    if result and _ends_line(result[-1]):
        result[-1] = BR
    if len(result) > 1 and isinstance(result[0], Token) and TAG.match(result[0].markup) and _ends_line(result[1]):
        result[1] = _on_same_line(result[1])  # any tag that is alone on the first line would
    return result


def _on_same_line(line_ending: str | Token) -> str | Token:
    return " " if _is_space(line_ending) else BR


def _separate(parts: Parts) -> Parts:
    """Join strings, and put a space between neighbours that would be read as one address, code span or link."""
    result: Parts = []
    for part in parts:
        if result and isinstance(part, str) and isinstance(result[-1], str):
            result[-1] += part
            continue
        if result and _merges(result[-1], part):
            result.append(Token("space", 0, 0, markup=" "))
        result.append(part)
    return result


def _merges(left: str | Token, right: str | Token) -> bool:
    if isinstance(left, Token) and isinstance(right, Token) and left.end == right.start:
        return False  # as in the source
    if isinstance(left, Token) and left.name == "#url":
        return not AFTER_URL.match(right) if isinstance(right, str) else right.kind == "placeholder"
    if isinstance(left, Token) and left.name == "#email":
        return not _is_emphasis(right, closing=True) and EXTENDS_EMAIL.match(_markup(right)) is not None
    if isinstance(right, Token) and right.name in ("#url", "#email"):
        last = _markup(left)[-1]
        return last.isalnum() or (right.name == "#email" and isinstance(left, str) and last in ".+-_")
    return (
        isinstance(left, Token)
        and isinstance(right, Token)
        and left.markup[-1] + right.markup[:1] in ("``", "$$", "][")
    )


def _escape(parts: Parts, context: Context, env: EnvType) -> list[str]:
    """Each part's text. The patterns see the whole paragraph, and only the model's strings are changed."""
    texts = [_markup(part) for part in parts]
    whole = "".join(texts)
    unsafe = {match.start() for match in INLINE.finditer(whole)}
    prose = "".join(part if isinstance(part, str) else part.text for part in parts)
    special = "|" * (context == "cell")
    special += "~" * (prose.count("~") > 1 or any(text.startswith("~") for text in texts))
    special += "$" * (whole.count("$") > 1 and MAY_BE_MATH.search(whole) is not None)
    if context == "heading" and (match := ENDS_HEADING.search(whole)):
        unsafe.add(match.start())

    start = 0
    for index, part in enumerate(parts):
        end = start + len(texts[index])
        if isinstance(part, str):
            starts_line = not index or _ends_line(parts[index - 1])
            ends_line = index + 1 == len(parts) or _ends_line(parts[index + 1])
            if (
                context == "paragraph"
                and starts_line
                and (match := STARTS_BLOCK.match(whole, start, end + (not ends_line)))
            ):
                unsafe.add(match.end())
            for match in BRACKETS.finditer(whole, start, end + 1):
                label = match[1]
                if label is None or match.end() > end or normalizeReference(label) in env.get("references", ()):
                    unsafe |= {match.start(), match.end() - 1}
            texts[index] = "".join(
                "\\" + character if position in unsafe or character in special else character
                for position, character in enumerate(part, start)
            )
        start = end
    return texts


def _label_links(parts: Parts, texts: list[str]) -> None:
    """Turn `[text]` and `[text][]` into `[text][label]` where the text is no longer the label."""
    first = 0
    for index, part in enumerate(parts):
        if isinstance(part, Token) and part.name == MARKDOWN_LINK:
            if part.label and normalizeReference(NEW_LINE.sub(" ", "".join(texts[first:index]))) != normalizeReference(
                part.label
            ):
                texts[index] = f"][{part.label}]"
            first = index + 1
