"""Parses the manual's pages into code blocks, links, anchors and inline code."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


@dataclass(frozen=True)
class Block:
    place: str  # page:line
    language: str
    text: str


def _parse(text):
    return MarkdownIt().enable("table").parse(text)


@cache
def _tokens(page):
    return _parse((ROOT / page).read_text(encoding="utf-8"))


def _spans(page):
    return [span for token in _tokens(page) for span in token.children or ()]


def blocks(page):
    fences = [token for token in _tokens(page) if token.type in ("fence", "code_block")]
    return [Block(f"{page}:{fence.map[0] + 1}", fence.info.strip(), fence.content) for fence in fences]


def opens_with_example(text):
    """Whether the title and one paragraph are followed by a console block that shows a command and its output."""
    parts = [token for token in _parse(text) if token.level == 0 and token.nesting >= 0][:3]
    if [part.type for part in parts] != ["heading_open", "paragraph_open", "fence"] or parts[2].info != "console":
        return False
    first, *others = parts[2].content.replace("\\\n", "").splitlines()
    return first.startswith("$ ") and any(line.strip(" .") and not line.startswith("$ ") for line in others)


def inline_code(page):
    return [span.content for span in _spans(page) if span.type == "code_inline"]


def relative_links(page):
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in _spans(page)]
    return [target for target in targets if target and not re.match(r"\w+:", target)]


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for heading in (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"):
        name = re.sub(r"[^\w -]", "", "".join(span.content for span in heading.children).lower()).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found
