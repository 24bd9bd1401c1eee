"""An XML tree that knows where each tag is in the text, so that a file can be changed in place. lxml's does not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers.expat import ExpatError

from nmt.documents.units import ParseError
from nmt.io.xml.parser import create_parser, describe

_MAX_DEPTH = 200
_START_TAG = re.compile(r"""<([^\s/>]++)(?:[^>"']++|"[^"]*+"|'[^']*+')*+>""")
ATTRIBUTE = re.compile(r"""\s++([^\s=]++)\s*+=\s*+("[^"]*+"|'[^']*+')""")


@dataclass(eq=False, slots=True)
class Element:
    name: str  # bare if it is in the root's namespace, and else after its namespace and a space
    written_name: str  # with any prefix
    attributes: dict[str, str]
    start_tag: str
    start: int
    content_end: int = 0
    end: int = 0
    content: "list[Element | str]" = field(default_factory=list)

    @property
    def content_start(self) -> int:
        return self.start + len(self.start_tag)

    @property
    def text(self) -> str:
        return "".join(one if isinstance(one, str) else one.text for one in self.content)

    def children(self, *names: str) -> list["Element"]:
        return [one for one in self.content if isinstance(one, Element) and (not names or one.name in names)]

    def child(self, name: str) -> "Element | None":
        return next(iter(self.children(name)), None)

    def descendants(self) -> Iterator["Element"]:
        for child in self.children():
            yield child
            yield from child.descendants()


def parse_xml(text: str) -> Element:
    data, parser = text.encode(errors="surrogatepass"), create_parser()
    stack = [Element("", "", {}, "", 0)]
    own_namespace, last_byte, last_offset = "", 0, 0

    def offset() -> int:
        nonlocal last_byte, last_offset
        last_offset += len(data[last_byte : parser.CurrentByteIndex].decode())
        last_byte = parser.CurrentByteIndex
        return last_offset

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal own_namespace
        namespace, _, bare = name.rpartition(" ")
        own_namespace = namespace if len(stack) == 1 else own_namespace
        if len(stack) > _MAX_DEPTH:
            raise ExpatError("the elements are nested too deeply")
        tag = _START_TAG.match(text, offset())
        assert tag
        element = Element(bare if namespace == own_namespace else name, tag[1], attributes, tag[0], tag.start())
        stack[-1].content.append(element)
        stack.append(element)

    def end(name: str) -> None:
        element = stack.pop()
        if element.start_tag.endswith("/>"):
            element.content_end = element.end = element.content_start
        else:
            element.content_end = offset()
            element.end = text.index(">", element.content_end) + 1

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = lambda characters: stack[-1].content.append(characters)
    try:
        parser.Parse(data, True)
    except ExpatError as error:
        raise ParseError(parser.CurrentLineNumber, describe(error)) from None
    return stack[0].children()[0]


def with_attributes(start_tag: str, values: dict[str, str]) -> str:
    """Set attributes, whose values must need no escapes. All else in the tag stays as it is."""
    missing = dict(values)

    def replace(found: re.Match[str]) -> str:
        return f'{found[0].removesuffix(found[2])}"{missing.pop(found[1])}"' if found[1] in missing else found[0]

    tag = ATTRIBUTE.sub(replace, start_tag)
    end = len(tag.removesuffix(">").removesuffix("/").rstrip())
    return tag[:end] + "".join(f' {name}="{value}"' for name, value in missing.items()) + tag[end:]
