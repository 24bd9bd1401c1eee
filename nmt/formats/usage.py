"""What input a model expects, and how to treat its output, as its folder records it."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, cast

from nmt.text.language_tags import LanguageTag, language_tags


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The field names are those of config.json. A source tag is stored as it is prepended, such as "<2de> "."""

    source_lang: str | None = None
    target_lang: str | None = None  # the only one, or the default of a model with language tokens
    split_sentences: bool = True  # false for a model that reads several sentences at once
    summarises: bool = False  # if true, the output may omit protected spans, such as URLs
    tags: tuple[str, ...] = ()  # the input must start with one of these, if any; "" allows untagged input
    inherited_tags: tuple[str, ...] = ()  # tags from before fine-tuning: allowed, but never required
    subwords: str | None = None  # how a model of segmented text marks them: "bpe" with @@, or "spm" with ▁
    tokenized: bool | None = None  # whether a corrector's training text had spaces around punctuation, if known
    min_confidence: float = 0.0  # a corrector's edits below this are dropped

    @cached_property
    def language_tags(self) -> list[LanguageTag]:
        return language_tags([*self.tags, *self.inherited_tags])

    @classmethod
    def from_json(cls, manifest: dict[str, Any]) -> "Usage":
        values = {field.name: manifest[field.name] for field in fields(cls)}
        for field in fields(cls):
            key, value, kind = field.name, values[field.name], cast(type, field.type)
            if key.endswith("tags") and isinstance(value, list) and all(isinstance(tag, str) for tag in value):
                values[key] = tuple(value)
            elif key.endswith("tags") or not isinstance(value, int | float if kind is float else kind):
                raise TypeError(f"{key} cannot be {value!r}")
        return cls(**values)
