"""The syntaxes of format strings, such as printf's and ICU's."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Syntax(NamedTuple):
    """`pattern` matches directives, and escapes as its group `escape`.

    It also matches a special character that stands alone, so that a faulty message keeps its fault.
    Its empty group `position` marks where a directive that takes the next argument could have a number.
    """

    pattern: re.Pattern[str]
    escapes: Mapping[str, str]  # for each special character in text; a similar one, where the syntax has no escape
    allows_numbers: bool = False

    def directives(self, text: str) -> list[re.Match[str]]:
        return [found for found in self.pattern.finditer(text) if found.lastgroup != "escape"]

    def escape(self, text: str) -> str:
        return text.translate(str.maketrans(dict(self.escapes)))

    def unescape(self, text: str) -> str:
        return self.pattern.sub(lambda found: found[0][0] if found.lastgroup == "escape" else found[0], text)

    def number(self, text: str) -> tuple[str, dict[str, str]]:
        """Number the positional directives, to tell them apart. Also returns each one's original, in order."""
        originals: dict[str, str] = {}

        def numbered(found: re.Match[str]) -> str:
            if found.lastgroup != "position":
                return found[0]
            number = len(originals) if found[0][0] == "{" else f"{len(originals) + 1}$"
            originals[new := f"{found[0][0]}{number}{found[0][1:]}"] = found[0]
            return new

        return self.pattern.sub(numbered, text), originals

    def unnumber(self, text: str, originals: dict[str, str]) -> str:
        """Keep the numbers only if the order has changed and the syntax allows them. Else restore the old order."""
        order = [found[0] for found in self.directives(text) if found[0] in originals]
        if order != list(originals) and self.allows_numbers and not any("*" in one for one in originals):
            return text
        rest = iter(originals.values())
        return self.pattern.sub(lambda found: next(rest, found[0]) if found[0] in originals else found[0], text)


def _printf(conversion: str, *, other: str = "(?!)", flags: str = "", allows_numbers: bool = True) -> Syntax:
    size = r"(?:\*(?:\d++\$)?|\d++)?"
    directive = rf"(?:\d++\$|(?P<position>))(?:[-+ #0{flags}]|(?<=[%$])'[^\w\s](?=\d))*+{size}(?:\.{size})?{conversion}"
    return Syntax(re.compile(rf"(?P<escape>%%)|%(?:{other}|{directive})?"), {"%": "%%"}, allows_numbers)


def _nested_braces(depth: int) -> str:
    """A recursive pattern would take quadratic time on braces that do not close."""
    return rf"\{{(?:[^{{}}]++|{_nested_braces(depth - 1) if depth else '(?!)'})*+\}}"


BRACES = re.compile(_nested_braces(16))
ICU_CHOICE = re.compile(r"\{\s*+[\w.]++\s*+,\s*+(?:plural|select|selectordinal)\s*+,")
_PARENTHESES = {"{": "(", "}": ")"}
_I18NEXT_AND_CHROME = r"\$t\((?:[^()]++|\([^()]*+\))*+\)|\$[a-zA-Z_@][\w@]*+\$|@(?:\.[a-z]++)?:\w++(?:\.\w++)*+"
_ICU = rf"{_I18NEXT_AND_CHROME}|'\{{[^{{}}']*+\}}'|'[{{}}#]++'|[$%]?{BRACES.pattern}|[{{}}]"

PLAIN = Syntax(re.compile(_I18NEXT_AND_CHROME), {})
ICU = Syntax(re.compile(_ICU), _PARENTHESES)  # which covers {{name}} too
ICU_BRANCH = Syntax(re.compile(f"{_ICU}|#"), _PARENTHESES | {"#": "＃"})
CHROME = Syntax(re.compile(rf"(?P<escape>\$\$)|\$[\w@]++\$|\$\d?|{BRACES.pattern}|[{{}}]"), {"$": "$$"})

_C = _printf(r"(?:<PRI\w++>|(?:hh|ll|[hlLqjzZt])?[a-zA-Z@])", other="m", flags="'I")
_PRINTF = _printf("l?[a-zA-Z]", flags="'")
_FIELD = r"\{(?:(?P<position>)(?=[!:}])|(?=\w))(?:[^{}]++|\{[^{}]*+\})*+\}"
_FORMAT = Syntax(re.compile(rf"(?P<escape>\{{\{{|\}}\}})|{_FIELD}|[{{}}]"), {"{": "{{", "}": "}}"}, True)
_QT = Syntax(re.compile(r"%L?(?:\d\d?|n)|%"), {"%": "％"})
_LISP = Syntax(re.compile(r"(?P<escape>~~)|~[\d,#vV:@]*+.?"), {"~": "~~"})

# By gettext's flag, without its "-format".
GETTEXT_FORMATS = {
    **dict.fromkeys(("c", "objc"), _C),
    **dict.fromkeys(("awk", "d", "elisp", "javascript", "librep", "perl", "php", "tcl"), _PRINTF),
    **dict.fromkeys(("python-brace", "csharp", "c++", "rust"), _FORMAT),
    **dict.fromkeys(("qt", "qt-plural", "kde", "kde-kuit"), _QT),
    **dict.fromkeys(("smalltalk", "ycp"), Syntax(re.compile(r"(?P<escape>%%)|%\d?"), {"%": "%%"})),
    **dict.fromkeys(("lisp", "scheme"), _LISP),
    **dict.fromkeys(("lua", "go"), _printf("[a-zA-Z]", other=r"\[\d++\][a-zA-Z]", allows_numbers=False)),
    "python": _printf("[hlL]?[a-zA-Z]", other=r"\([^()]*+\)[-+ #0]*+[\d.]*+[hlL]?[a-zA-Z]", allows_numbers=False),
    "object-pascal": _printf("[a-zA-Z]", other=r"\d++:-?[\d.]*+[a-zA-Z]", allows_numbers=False),
    "ruby": _printf("[a-zA-Z]", other=r"\{\w++\}|[-+ #\d.]*+<\w++>[-+ #\d.]*+[a-zA-Z]"),
    "java-printf": _printf("[tT]?[a-zA-Z]", other="n", flags=",("),
    "boost": _printf("[hlL]*+[a-zA-Z]", other=r"\d++%|\|[^|]*+\|"),
    "gcc-internal": _printf("q?[+#]?(?:ll|[lw])?[a-zA-Z]", other="[<>'m]"),
    "java": Syntax(re.compile(rf"(?P<escape>'')|'[^']*+'|{BRACES.pattern}|['{{}}]"), _PARENTHESES | {"'": "''"}),
    "perl-brace": Syntax(re.compile(r"\{\w++\}|[{}]"), _PARENTHESES),
    "sh": Syntax(re.compile(r"\$(?:\{\w++\}|[a-zA-Z0-9_]*+)"), {"$": "＄"}),
}


def union(syntaxes: list[Syntax]) -> Syntax:
    """For a message with several flags. The first syntax that has positional directives keeps them."""
    first, *others = sorted(syntaxes, key=lambda one: "%" not in one.escapes)
    pattern, escapes = first.pattern.pattern, dict(first.escapes)
    for other in others:
        if not escapes.keys() & other.escapes.keys():  # its escapes are then directives, and come back as they are
            pattern += "|" + re.sub(r"\?P<\w+>", "?:", other.pattern.pattern)
            escapes |= other.escapes
    return Syntax(re.compile(pattern), escapes, first.allows_numbers)
