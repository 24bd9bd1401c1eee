"""What a model expects of its input, as its folder remembers it."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The defaults are those of a folder that says nothing. A tag is written as it goes before a source: "<2de> "."""

    source_lang: str | None = None
    split_sentences: bool = True  # false for a model that reads several sentences at once
    summarises: bool = False  # so its output may leave out a URL or a number
    tags: tuple[str, ...] = ()  # it needs one of these, if there are any; "" is among them if it also takes plain text
    inherited_tags: tuple[str, ...] = ()  # those of the model that it was fine-tuned from: allowed, but never needed

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> "Usage":
        given = {key.name: description[key.name] for key in fields(cls) if key.name in description}
        for key, value in given.items():
            if key.endswith("tags") and isinstance(value, list) and all(isinstance(tag, str) for tag in value):
                given[key] = tuple(value)
            elif not isinstance(value, str | None if key == "source_lang" else type(getattr(cls, key))):
                raise TypeError(f"{key} cannot be {value!r}")
        return cls(**given)
