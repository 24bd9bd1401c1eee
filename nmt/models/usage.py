"""What a model expects of its input, as its folder remembers it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The defaults are those of a folder that says nothing. A tag is written as it goes before a source: "<2de> "."""

    source_lang: str | None = None
    split_sentences: bool = True  # false for a model that reads several sentences at once
    tags: tuple[str, ...] = ()  # it needs one of these, if there are any; "" is among them if it also takes plain text
    inherited_tags: tuple[str, ...] = ()  # those of the model that it was fine-tuned from: allowed, but never needed

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> "Usage":
        language, splits = description.get("source_lang"), description.get("split_sentences", True)
        if not (isinstance(language, str | None) and isinstance(splits, bool)):
            raise TypeError("source_lang must be text or null, and split_sentences true or false")
        tags, inherited = (description.get(key, []) for key in ("tags", "inherited_tags"))
        if not all(isinstance(one, list) and all(isinstance(tag, str) for tag in one) for one in (tags, inherited)):
            raise TypeError("tags and inherited_tags must be lists of text")
        return cls(source_lang=language, split_sentences=splits, tags=tuple(tags), inherited_tags=tuple(inherited))
