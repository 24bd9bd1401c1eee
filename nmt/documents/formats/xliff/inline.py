"""The content of an XLIFF source as a message, with its inline elements as codes."""

import re
from collections.abc import Hashable
from xml.sax.saxutils import escape

from nmt.documents.formats.common import combine, find_pairs
from nmt.documents.formats.messages.message import MARKER, Kind, marker, parse_message
from nmt.documents.formats.xliff.tree import Element
from nmt.documents.units import Document
from nmt.log import log

CONTAINERS = ("g", "mrk", "pc")
_ANGULAR_TAG = re.compile(r"(START|CLOSE)_(\w+?)(?:_\d+)?")


def is_translatable(element: Element, inherited: bool) -> bool:
    if element.attributes.get("mtype") == "protected":
        return False
    return {"yes": True, "no": False}.get(element.attributes.get("translate", "").lower(), inherited)


def _has_translatable_part(element: Element, inherited: bool) -> bool:
    return inherited or any(is_translatable(one, False) for one in element.descendants())


class InlineReader:
    """Reads the sources of one unit in order, since <sm> and <em> may be in different segments."""

    def __init__(self, text: str, newline: str) -> None:
        self._text, self._newline = text, newline
        self._annotations: dict[str, bool] = {}  # the `translate` of each <sm> that is still open

    def read(self, source: Element, translate: bool, preserves_space: bool) -> Document:
        """The document renders the content of the target, as XML."""
        codes: list[tuple[Kind, str, Hashable]] = []
        parts = self._flatten(source, translate, codes)
        partners = find_pairs((kind, name) for kind, _, name in codes)
        kinds: list[Kind] = [
            "empty" if kind in ("open", "close") and index not in partners else kind
            for index, (kind, _, _) in enumerate(codes)
        ]
        message = "".join(part if isinstance(part, str) else marker(kinds[part], part) for part in parts)
        original = self._text[source.content_start : source.content_end]

        def assemble(outputs: list[str]) -> str:
            if (output := outputs[0]) == message:
                return original
            order = [int(found[2]) for found in MARKER.finditer(output)]
            if len(find_pairs((kinds[index], codes[index][2]) for index in order)) < len(partners):
                log.warning("An XLIFF source is copied, since its inline elements cross the braces of its ICU syntax.")
                return original
            if not codes and original.lstrip().startswith("<![CDATA["):
                return f"<![CDATA[{output.replace(']]>', ']]]]><![CDATA[>')}]]>".replace("\n", self._newline)
            return MARKER.sub(lambda found: codes[int(found[2])][1], self._escape(output))

        return combine([parse_message(message, ignores_indentation=not preserves_space)], assemble)

    def _flatten(self, parent: Element, translate: bool, codes: list[tuple[Kind, str, Hashable]]) -> list[str | int]:
        """Return texts and indices of `codes`. Each code has a kind, its XML, and a name that its partner shares."""
        parts: list[str | int] = []

        def add(kind: Kind, markup: str, name: Hashable = None) -> None:
            parts.append(len(codes))
            codes.append((kind, markup, name))

        for node in parent.content:
            is_on = next(reversed(self._annotations.values()), translate)
            if isinstance(node, str):
                kept: Kind = "placeholder" if translate else "break"  # what encloses translated text must not move
                parts.append(node) if is_on or node.isspace() else add(kept, self._escape(node))
            elif (
                node.name in CONTAINERS and node.content and _has_translatable_part(node, is_translatable(node, is_on))
            ):
                add("open", node.start_tag, node)
                parts += self._flatten(node, is_translatable(node, is_on), codes)
                add("close", self._text[node.content_end : node.end], node)
            else:
                kind, name = _classify(node)
                add(kind, self._text[node.start : node.end], (parent, name))  # only siblings make a pair
                if node.name == "sm" and "translate" in node.attributes:
                    self._annotations[node.attributes.get("id", "")] = is_translatable(node, is_on)
                elif node.name == "em":
                    self._annotations.pop(node.attributes.get("startRef", ""), None)
        return parts

    def _escape(self, text: str) -> str:
        return escape(text, {"\r": "&#13;"}).replace("\n", self._newline)


def _classify(element: Element) -> tuple[Kind, str | None]:
    """The kind of an element that is copied whole, and the name that it shares with any partner."""
    name, get = element.name, element.attributes.get
    if get("ctype") == "lb" or get("subType") == "xlf:lb" or get("equiv") == "LINE_BREAK":
        return "break", None
    if name in ("it", "cp") or get("canReorder") in ("no", "firstNo") or (name in CONTAINERS and not element.content):
        return "empty", None
    if name in ("bx", "bpt", "sc", "sm"):
        return "open", get("rid") or get("id")
    if name in ("ex", "ept", "ec", "em"):
        return "close", get("startRef") or get("rid") or get("id")
    if tag := _ANGULAR_TAG.fullmatch(get("id", "")):
        return "open" if tag[1] == "START" else "close", tag[2]
    return "placeholder", None
