"""Markdown's inline content as tokens. markdown-it-py parses it, and its rules are wrapped to record offsets."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from markdown_it import MarkdownIt
from markdown_it.common.utils import unescapeAll
from markdown_it.rules_inline import StateInline
from markdown_it.utils import EnvType
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from nmt.documents.formats.html import tokenizer as html
from nmt.documents.formats.html.elements import MARKDOWN_LINK, Kind, Run, Token
from nmt.documents.formats.html.templates import TEMPLATE, template_token

Writer = Callable[[list[str | Token]], str]
Rule = Callable[[StateInline, bool], bool]

MAX_NESTING = 100
_IN_URL = r"[^\s<>()\[\]`]"
URL = rf"(?<![^\W_])(?:https?://|ftp://|www\.)(?:{_IN_URL}|\({_IN_URL}*\))+(?<![?!.,:;*_~'\"\\])"
EMAIL = r"(?<![\w.+-])[^\W_][\w.+-]*+@[\w-]++(?:\.[a-zA-Z0-9-]++)+(?::[\w./-]*[^\W_])?"  # or git@host:path
# What is taken before markdown-it's rules see it. A group's name gives its token's kind.
INLINE = re.compile(
    r"(?P<br>(?:(?<! )  ++|\\)\n[ \t]*)|(?P<wrap>(?<![ \t])[ \t]*+\n[ \t]*|\n[ \t]*)"
    r"|(?P<block>\A\[[ xX]\](?=\s)|\A\[![A-Za-z]+\]|(?:(?m:^)|(?<=[\n ] )):::.*)"  # a task's box, an alert, a directive
    r"|(?P<empty>\[\^[^\s\[\]]+\](?!\()|\{#[\w:.-]+\})"  # a footnote's reference, a heading's id
    r"|(?P<wiki_link>!?\[\[[^\[\]\n]++\]\](?![(\[]))"  # its text is its target
    rf"|(?P<url>{URL})|(?P<email>{EMAIL})"
    rf"|(?P<placeholder>(?<![\w:]):[a-z0-9_+-]+:(?![\w:]))|(?P<template>{TEMPLATE})"
    r"|[\\`*_~\[\]!<$]"
)
WORDS = re.compile(r"(?P<space>[ \t]+)|[^ \t]+(?: [^ \t]+)*")
TITLE = re.compile(r"""\s("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|\((?:\\.|[^()\\])*+\))\s*\)$""", re.S)
EMPHASIS = {"em": "*", "strong": "**", "s": "~~"}  # the names differ from HTML's, whose tags they never pair with


def _text(state: StateInline, silent: bool) -> bool:
    """Skip plain text, or take what INLINE names."""
    match = INLINE.search(state.src, state.pos, state.posMax)
    if not match or match.start() > state.pos:
        start, state.pos = state.pos, match.start() if match else state.posMax
        if not silent:
            state.pending += state.src[start : state.pos]
        return True
    # A silent call counts the brackets in a link's text, and would take a wiki link there for a nested link.
    if not match.lastgroup or (silent and match.lastgroup == "wiki_link"):
        return False
    if not silent:
        state.push(match.lastgroup, "", 0).meta["match"] = match
    state.pos = match.end()
    return True


def _with_offsets(rule: Rule, state: StateInline, silent: bool) -> bool:
    if state.pending and not silent:
        state.pushPending()  # or it would count among the rule's nodes
    start, count = state.pos, len(state.tokens)
    if not rule(state, silent):
        return False
    if silent or len(state.tokens) == count:
        return True
    first, last = state.tokens[count], state.tokens[-1]
    if state.src[start] in "*_~":  # a node for each delimiter
        for node in state.tokens[count:]:
            node.map = [start, start := start + len(node.content)]
    elif last.type == "image" or (last.type == "link_close" and last.markup != "autolink"):
        bracket = start + (last.type == "image")
        label_end = state.md.helpers.parseLinkLabel(state, bracket)
        first.map = [start, bracket + 1]
        last.map = [start if last is first else label_end, state.pos]
        last.meta.update(brackets=(bracket + 1, label_end), has_title="title" in first.attrs)
    else:
        first.map = [start, state.pos]
    return True


def _make_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING, "strikethrough_single_tilde": True})
    parser.enable(["table", "strikethrough"])
    parser.use(admon_plugin)
    parser.use(footnote_plugin, inline=False, move_to_end=False)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    parser.core.ruler.enableOnly(["block"])
    parser.disable(["fragments_join", "newline", "footnote_ref"])
    ruler = parser.inline.ruler
    ruler.at("text", _text)
    for name, rule in zip(ruler.get_active_rules(), ruler.getRules(""), strict=True):
        if name != "text":
            ruler.at(name, partial(_with_offsets, rule))
    return parser


PARSER = _make_parser()


def tokenize(text: str, start: int, end: int, env: EnvType, write_alt: Writer) -> list[Token]:
    tokens: list[Token] = []
    for token in [*_markup(text, start, end, env, write_alt), None]:
        tokens += _words(text, tokens[-1].end if tokens else start, token.start if token else end)
        if token:
            tokens.append(token)
    return tokens


def _words(text: str, start: int, end: int) -> Iterator[Token]:
    for match in WORDS.finditer(text, start, end):
        yield (
            Token("space", *match.span()) if match["space"] else Token("text", *match.span(), "", unescapeAll(match[0]))
        )


def _markup(text: str, offset: int, stop: int, env: EnvType, write_alt: Writer) -> Iterator[Token]:
    for node in PARSER.inline.parse(text[offset:stop], PARSER, env, []):
        if match := node.meta.get("match"):
            if node.type == "template":
                yield template_token(match, offset)
            else:
                kind = "placeholder" if node.type in ("url", "email", "wiki_link") else node.type
                yield Token(kind, offset + match.start(), offset + match.end(), f"#{node.type}")  # type: ignore[arg-type]
            continue
        if not node.map or node.type in ("text", "text_special"):
            continue
        start, end = offset + node.map[0], offset + node.map[1]
        side: Kind = "start" if node.nesting > 0 else "end"
        if node.type == "html_inline":
            yield from html.tokenize(text, start, end)
        elif node.tag in EMPHASIS:
            # Of the two delimiters of strong emphasis, the inner one has the node.
            start, end = start - (node.type == "strong_open"), end + (node.type == "strong_close")
            yield Token(side, start, end, EMPHASIS[node.tag], closing=side == "end")
        elif node.type == "link_open" and node.markup != "autolink":
            yield Token("start", start, end, MARKDOWN_LINK)
        elif "brackets" in node.meta:
            first, last = (offset + position for position in node.meta["brackets"])
            token = Token("end", start, end, MARKDOWN_LINK, closing=True)
            # A shortcut or collapsed reference needs its old text as a label.
            label = " ".join(text[first:last].split()) if text[last:end] in ("]", "][]") else ""
            if node.type == "image":
                token = Token("placeholder", start, end)
                alt = tokenize(text, first, last, env, write_alt)
                ending = [Token("block", last, end, MARKDOWN_LINK, closing=True, label=label)] if label else []
                token.attributes = (Run(alt + ending, write_alt),)
            else:
                token.label = label
            if node.meta["has_title"] and (title := TITLE.search(text, last, end)):
                token.attributes += (_title(text, *title.span(1)),)
            yield token
        else:
            yield Token("placeholder", start, end)


def _title(text: str, start: int, end: int) -> Run:
    special = re.compile(rf"[\\|{'()' if text[start] == '(' else text[start]}]|&(?=#?\w+;)|(?<=\{{)[{{%#]")

    def write(parts: list[str | Token]) -> str:
        return "".join(special.sub(r"\\\g<0>", part) if isinstance(part, str) else part.markup for part in parts)

    return Run(html.text_tokens(text, start + 1, end - 1, unescapeAll), write)
