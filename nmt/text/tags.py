"""Source tags and task prefixes, which tell a model what to do, and go before every sentence."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from nmt.errors import UserError
from nmt.log import log
from nmt.text.language_tags import language_tag, language_tags

_LANGUAGE_TAG = r">>[\w-]+<<|<2[a-z][\w-]*>"
_T5_PREFIX = r"(?:[Tt]ranslate \w+ to \w+|[Ss]ummari[sz]e|grammar|gec): "
_INLINE_TAG = rf"(?:{_LANGUAGE_TAG}|__[\w-]+__|<[^\s<>]+>)\s"
BRACKETED_TAG = re.compile(r"<[^\s<>]+>|__\w+__|\[\w+\]")  # such as <news>, unlike a prompt
_BRACKETED = re.compile(rf"(?:{BRACKETED_TAG.pattern})(?= )")
_SUMMARY = re.compile(r"\bsummar(?:y|i[sz])|\btl;?dr\b", re.IGNORECASE)
_MAX_SHOWN = 20


class Tags:
    """Finds the tag of each line: the one that it starts with, `source_prefix`, or the model's only one."""

    def __init__(
        self,
        source_prefix: str,
        needed: Sequence[str],
        allowed: Sequence[str],
        is_one_token: Callable[[str], bool],
        *,
        is_pretrained: bool,
        corrects: bool,
    ) -> None:
        """A source needs one of `needed`, unless there are none or one is empty. It may have one of `allowed`."""
        self._choices, self._is_one_token = [tag for tag in needed if tag], None if is_pretrained else is_one_token
        self._is_needed = bool(needed) and "" not in needed
        self._known = {tag.strip(): tag for tag in (*allowed, *self._choices) if tag}
        self._source_prefix = self._known.get(source_prefix.strip(), source_prefix)
        names = [re.escape(name) + r"\b" * name[-1].isalnum() for name in sorted(self._known, key=len, reverse=True)]
        # After a source_prefix, words that look like a task's prefix are text to translate.
        patterns = [*names, *[_T5_PREFIX] * is_pretrained] if not self._source_prefix.strip() else []
        self._names_language = bool(language_tag(self._source_prefix))
        if self._names_language and not corrects:  # a line that has it already must not get it twice
            patterns.append(re.escape(self._source_prefix.strip()))
        self._inline_tag = re.compile("|".join([*patterns, *[_LANGUAGE_TAG] * (not corrects)]) or "(?!)")
        if self._choices and (prefix := self._source_prefix.lstrip()) and not prefix.startswith(tuple(self._known)):
            problem = f"this model was not trained with source_prefix={self._source_prefix!r}"
            if self._is_needed or self._inline_tag.match(self._source_prefix):
                raise UserError(f"{problem}; {self._hint()}")
            log.warning(f"T{problem[1:]}; {self._hint()}.")
        # The prefix of a line without a tag. None if every line needs its own.
        self.default: str | None = self._source_prefix
        if self._is_needed and not self._source_prefix.strip():
            self.default = self._choices[0] if len(self._choices) == 1 else None

    def may_have_tag(self, line: str) -> bool:
        return self.default is None or self._inline_tag.match(line) is not None

    def split(self, line: str) -> tuple[str | None, int]:
        """The prefix for each of the line's sentences, and where its text starts."""
        start = len(line) - len(line.lstrip())
        found = self._inline_tag.match(line, start)
        # A tag that the model folder does not list is still one piece of its vocabulary.
        if not found and self._is_one_token and (word := _BRACKETED.match(line, start)) and self._is_one_token(word[0]):
            found = word
        if not found:
            return self.default, 0
        name = found[0].strip()
        if self._choices and name not in self._known:
            raise UserError(f"this model was not trained with the tag {name!r}; {self._hint()}")
        prefix = self._known.get(name, f"{name} ")
        own_tag_wins = self._source_prefix in (prefix, *self._choices) or (self._names_language and language_tag(name))
        if not own_tag_wins:
            prefix = self._source_prefix + prefix
        return prefix, len(line) - len(line[found.end() :].lstrip())

    def missing(self) -> UserError:
        example = next((tag.target for tag in language_tags(self._choices)), None)
        by_language = f"give target_lang, such as {example}, or " if example else ""
        return UserError(f"this model needs a tag before each source; {by_language}{self._hint()}")

    def _hint(self) -> str:
        shown = ", ".join(f'"{tag}"' for tag in self._choices[:_MAX_SHOWN])
        more = f" and {len(self._choices) - _MAX_SHOWN} more" * (len(self._choices) > _MAX_SHOWN)
        return f"give source_prefix one of {shown}{more}, or set raw=true"


def inline_tag(line: str, is_pretrained: bool) -> str:
    """What a line starts with, if it has the form of a tag or a task prefix."""
    found = re.match(f"{_INLINE_TAG}|{_T5_PREFIX}" if is_pretrained else _INLINE_TAG, line)
    return found[0] if found else ""


@lru_cache(maxsize=64)
def is_summary_prefix(prefix: str) -> bool:
    return bool(_SUMMARY.search(prefix))
