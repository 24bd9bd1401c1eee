"""What input a model expects, as its folder records it."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The field names are those of config.json. A source tag is stored as it is prepended, such as "<2de> "."""

    source_lang: str | None = None
    split_sentences: bool = True  # false for a model that reads several sentences at once
    summarises: bool = False  # if true, the output may omit protected spans, such as URLs
    tags: tuple[str, ...] = ()  # the input must start with one of these, if any; "" allows untagged input
    inherited_tags: tuple[str, ...] = ()  # tags from before fine-tuning: allowed, but never required
    subwords: str | None = None  # how a model of segmented text marks them: "bpe" with @@, or "spm" with ▁

    @classmethod
    def from_json(cls, manifest: dict[str, Any]) -> "Usage":
        values = {field.name: manifest[field.name] for field in fields(cls)}
        for key, value in values.items():
            if key.endswith("tags") and isinstance(value, list) and all(isinstance(tag, str) for tag in value):
                values[key] = tuple(value)
            elif not isinstance(value, str | None if getattr(cls, key) is None else type(getattr(cls, key))):
                raise TypeError(f"{key} cannot be {value!r}")
        return cls(**values)
