"""Upgrades for files that older releases stored, with a section for each format.

Each function is pure, and is called right after its file is read, so the rest of nmt sees only the current version.
"""

from collections.abc import Collection
from typing import Any

# Model folder (config.json). Versions 2 to 4 added model options, whose defaults mean what an older folder meant.

_ADDED_MODEL_FIELDS: dict[str, Any] = {
    # Version 2
    "corrects": False,
    # Version 5
    "source_lang": None,
    "split_sentences": True,
    "summarises": False,
    "tags": [],
    "inherited_tags": [],
    "file_checksums": {},
}


def migrate_model_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the top-level fields that an older config.json lacks."""
    return _ADDED_MODEL_FIELDS | manifest


def migrate_model_options(options: dict[str, Any], flags: Collection[str]) -> dict[str, Any]:
    """Give the options their declared types. `flags` names the boolean ones.

    Older releases stored what a Python caller passed, such as 1 or "true" for a flag, and True for a count.
    """
    return {
        name: bool(value) if name in flags else int(value) if isinstance(value, bool) else value
        for name, value in options.items()
    }
