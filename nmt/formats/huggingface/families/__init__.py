"""The checkpoint families that nmt loads.

To add one, subclass `Loader` (or `BartLoader`, if its weights are named like BART's) in a file of its own, and list it
in `FAMILIES` and docs/pretrained.md. Add a tiny checkpoint to `MAKERS` in tests/support/pretrained.py, which compares
it with transformers. Its layers must fit `TransformerConfig`. For a new kind of tokenizer files,
extend ../../export/tokenizer_files.py too.
"""

from pathlib import Path
from typing import Any

from nmt.errors import UserError, shorten
from nmt.formats.huggingface.families.bart import BartLoader
from nmt.formats.huggingface.families.m2m_100 import M2M100Loader
from nmt.formats.huggingface.families.marian import MarianLoader
from nmt.formats.huggingface.families.mbart import MBartLoader
from nmt.formats.huggingface.families.mt5 import MT5Loader
from nmt.formats.huggingface.families.t5 import T5Loader
from nmt.formats.huggingface.loader import Loader

FAMILIES: dict[str, type[Loader]] = {  # by model_type
    "marian": MarianLoader,
    "m2m_100": M2M100Loader,
    "mbart": MBartLoader,
    "t5": T5Loader,
    "mt5": MT5Loader,
    "bart": BartLoader,
}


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
