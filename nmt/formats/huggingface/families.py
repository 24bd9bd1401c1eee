"""The checkpoint families that nmt loads.

To add one, subclass `Loader` (or `BartLoader`, if its weights are named like BART's) in a file of its own, and list it
in `FAMILIES` and docs/pretrained.md. Add a tiny checkpoint to `MAKERS` in tests/support/pretrained.py, which compares
it with transformers. Its layers must fit `TransformerConfig`, and its tokenizer must end a sentence with EOS alone.
"""

from pathlib import Path
from typing import Any

from nmt.errors import UserError, shorten
from nmt.formats.huggingface.bart import BartLoader
from nmt.formats.huggingface.loader import Loader
from nmt.formats.huggingface.marian import MarianLoader
from nmt.formats.huggingface.t5 import T5Loader

FAMILIES: dict[str, type[Loader]] = {"marian": MarianLoader, "t5": T5Loader, "bart": BartLoader}  # by model_type


def find_family(config: dict[str, Any], name: str | Path) -> type[Loader]:
    """Choose the loader for a config.json. Other families, and models with a head for another task, are rejected."""
    model_type, classes = str(config.get("model_type", "untyped")), config.get("architectures")
    classes = classes if isinstance(classes, list) else []
    if (family := FAMILIES.get(model_type)) and (not classes or any(cls in family.classes for cls in classes)):
        return family
    described = f"{model_type} ({', '.join(map(str, classes))})" if classes else model_type
    *names, last = (family.name for family in FAMILIES.values())
    supported = f"nmt loads only {', '.join(names)} and {last} models that generate text"
    raise UserError(f"{name} has the architecture {shorten(described)}; {supported}")
