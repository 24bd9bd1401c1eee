"""What a checkpoint's files tell of its input: the language, the tags or prefixes, and whether it summarises."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nmt.data.tokenizer import Tokenizer
from nmt.models.pretrained.layout import GENERATION_CONFIG, TOKENIZER_CONFIG, read_json
from nmt.models.pretrained.stored import StoredTensors
from nmt.models.usage import Usage


def read_usage(folder: Path, kind: str, given: dict[str, Any], source: Tokenizer, stored: StoredTensors) -> Usage:
    """`given` is its config.json."""
    if kind == "marian":
        return _marian(folder, source)
    tasks = given.get("task_specific_params") or {}
    settings = given | read_json(folder / GENERATION_CONFIG, is_optional=True)
    # Only a summariser asks for a least length. T5 lists summarising as one task among others.
    summarises = (settings.get("min_length") or 0) > 1 or (kind == "bart" and "summarization" in tasks)
    prefixes = tuple(task["prefix"] for task in tasks.values() if str(task.get("prefix") or "").strip())
    usage = Usage(split_sentences=not summarises, summarises=summarises)
    if prefixes and _is_original_t5(stored):
        return replace(usage, source_lang="en", tags=prefixes)
    return replace(usage, inherited_tags=prefixes)


def _marian(folder: Path, source: Tokenizer) -> Usage:
    language = read_json(folder / TOKENIZER_CONFIG, is_optional=True).get("source_lang")
    is_one_language = isinstance(language, str) and re.fullmatch("[a-z]{2,3}", language) and language != "mul"
    tags = sorted(f"{piece} " for piece in source.pieces().values() if re.fullmatch(">>.+<<", piece))
    # With one target language there is nothing to choose.
    return Usage(source_lang=language if is_one_language else None, tags=("", *tags) if len(tags) == 1 else tuple(tags))


def _is_original_t5(stored: StoredTensors) -> bool:
    """Fine-tuned models keep T5's list of tasks in their config, so only the weights tell them from the original.

    T5 was trained in bfloat16 and published in fp32, so the low bits of its weights are zero. Any update fills them.
    """
    rows = [
        matrix[0] for name, matrix in stored.tensors.items() if name.endswith((".q.weight", ".v.weight", ".wo.weight"))
    ]
    return all(row.dtype in (torch.float32, torch.float16) and row.equal(row.bfloat16().to(row.dtype)) for row in rows)
