"""Markdown: CommonMark with GitHub's extensions, math, front matter, wiki links and MkDocs' admonitions.

markdown-it-py finds the blocks. Their inline content is then parsed from a copy of the file in which the marks of
quotes and lists are spaces, so that every offset is also one in the file.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise

from markdown_it.token import Token as Node
from markdown_it.utils import EnvType

from nmt.documents.formats.html import tokenizer as html
from nmt.documents.formats.html.elements import MARKDOWN_BLOCK, Run, Token
from nmt.documents.formats.html.segmentation import build_document
from nmt.documents.formats.html.writer import write as write_html
from nmt.documents.formats.markdown import inline, writer
from nmt.documents.formats.markdown.inline import MAX_NESTING, PARSER
from nmt.documents.units import Document, ParseError, splice

FRONT_MATTER = re.compile(
    r"\s*(?:---[ \t]*\n(?!\s*\n)(?:.*\n)*?(?:---|\.\.\.)|\+\+\+[ \t]*\n(?:.*\n)*?\+\+\+)[ \t]*(?:\n|\Z)"
)
LINE_ENDING = re.compile(r"(\r\n?|\n)")
UNTITLED_ADMONITION = re.compile(r"[!?]{3}\+?[\w\s-]*+$")  # its words are CSS classes
CONTEXTS: dict[str, writer.Context] = {"heading_open": "heading", "th_open": "cell", "td_open": "cell"}


def parse(text: str, target_lang: str | None) -> Document:
    pieces = LINE_ENDING.split(text.replace("\0", "\ufffd"))
    lines, offsets = pieces[::2], [0, *accumulate(map(len, pieces))][::2]
    source = "\n".join(lines)
    if front_matter := FRONT_MATTER.match(source):
        source = "\n" * front_matter[0].count("\n") + source[front_matter.end() :]
    env: EnvType = {}
    blocks = list(_locate(PARSER.parse(source, env), lines, offsets))
    gaps = [(a, b, "\n".ljust(b - a)) for _, _, ranges in blocks for (_, a), (b, _) in pairwise(ranges)]
    bare = splice(text, gaps)

    runs = []
    for parent, node, ranges in blocks:
        start, end = ranges[0][0], ranges[-1][1]
        if node.type == "html_block":
            runs.append(_html_run(bare, start, end))
            continue
        underlined = parent.markup in ("=", "-")
        context = "paragraph" if underlined else CONTEXTS.get(parent.type, "paragraph")
        write = partial(writer.write, context, env)
        write_alt = partial(writer.write, "cell" if context == "cell" else "alt", env)
        # The block's end closes any tag that is left open, such as `<code>`.
        runs += [
            Run([Token("start", start, start, MARKDOWN_BLOCK)], write),
            Run(inline.tokenize(bare, start, end, env, write_alt), write),
            Run([Token("end", end, end, MARKDOWN_BLOCK)], write),
        ]
    return build_document(text, runs)


def _locate(
    nodes: list[Node], lines: list[str], offsets: list[int]
) -> Iterator[tuple[Node, Node, list[tuple[int, int]]]]:
    """Each block of inline content or HTML, after the node before it, and with the range of each of its lines."""
    column = 0
    for parent, node in pairwise([Node("", "", 0), *nodes]):
        if node.type == "tr_open":
            column = 0
        if not node.map:
            continue
        row = node.map[0]
        if node.level >= MAX_NESTING - 1:  # markdown-it would skip the rest
            raise ParseError(row + 1, "lists and quotes are nested too deeply")
        if node.type not in ("inline", "html_block") or not node.content.strip():
            continue
        is_title = parent.type == "admonition_title_open"  # the parser makes one up if the line has none
        if is_title and (UNTITLED_ADMONITION.search(lines[row]) or node.content not in lines[row]):
            continue
        if CONTEXTS.get(parent.type) == "cell":
            content = node.content.replace("|", "\\|")
            start = lines[row].index(content, column)
            column = start + len(content)
            yield parent, node, [(offsets[row] + start, offsets[row] + column)]
            continue
        ranges = []
        for number, line in enumerate(node.content.rstrip().split("\n"), row):
            content = line.lstrip(" \t")
            start = offsets[number] + lines[number].rindex(content)
            ranges.append((start, start + len(content)))
        yield parent, node, ranges


def _html_run(text: str, start: int, end: int) -> Run:
    tokens = html.tokenize(text, start, end)
    if len(tokens) > 1 and tokens[1].kind == "space" and "\n" in text[tokens[1].start : tokens[1].end]:
        tokens[1].kind = "block"  # an inline tag starts an HTML block only if it is alone on its line
    return Run(tokens, write_html)
