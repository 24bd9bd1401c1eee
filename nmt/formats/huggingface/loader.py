"""All of a checkpoint but its weights, in our terms.

A checkpoint's special tokens and bans. Its settings for the search, such as a summary's least length, are left.

What a checkpoint's files tell of its input: the language, the tags or prefixes, and whether it summarises.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface.bart import layer_settings, table_names, table_settings
from nmt.formats.huggingface.files import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    StoredTensors,
    family,
    read_json,
    reading,
    refuse_adapter,
    refuse_pointers,
    tokenizer_files,
    weight_files,
)
from nmt.formats.huggingface.tokenizers import read_tokenizers
from nmt.formats.usage import Usage
from nmt.models.config import TransformerConfig, config_from_json

_USUAL_POSITIONS = 512  # that all three families were trained with, or more


def read_checkpoint(
    folder: Path, given: dict[str, Any]
) -> tuple[TransformerConfig, Tokenizers, int, Usage, list[Sequence[int]]]:
    """Its settings, its tokenizers, its longest input, its usage and its tensors' shapes. `given` is config.json."""
    kind = family(given, folder)
    refuse_adapter(folder, folder)
    refuse_pointers([*weight_files(folder), *(folder / name for name in tokenizer_files(folder, kind))])
    stored = StoredTensors(folder)
    with reading(folder):
        tying = table_settings(given, stored)
    with reading(folder / CONFIG):
        config = config_from_json(TransformerConfig, layer_settings(kind, given) | tying)
    source_size, target_size = (len(stored.tensors[name]) for name in table_names(stored, config.shared_embeddings))
    tokenizers = read_tokenizers(folder, kind, source_size, target_vocabulary(folder, kind, given, target_size))
    with reading(folder / CONFIG):
        usage = read_usage(folder, kind, given, tokenizers.source, stored)
    # Learned positions also bound the output, which must have room to be longer than its source.
    longest = min(_USUAL_POSITIONS, (config.position_limit or 2 * _USUAL_POSITIONS) // 2)
    return config, tokenizers, max(longest - 1, 1), usage, [tensor.shape for tensor in stored.tensors.values()]


_DEFAULTS = {  # pad, the decoder's start, and EOS
    "marian": (58100, 58100, 0),
    "t5": (0, 0, 1),
    "bart": (1, 2, 2),
}


def target_vocabulary(folder: Path, kind: str, config: dict[str, Any], size: int) -> Vocabulary:
    """As far as the configs tell. The tokenizer adds its unknown token, its lead, and the rows that it lacks."""
    generation = read_json(folder / GENERATION_CONFIG, is_optional=True)
    given = {key: value for one in (config, generation) for key, value in one.items() if value is not None}

    def token(key: str, value: Any) -> int:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not (isinstance(value, int) and 0 <= value < size):
            raise ValueError(f"{key} holds {value!r}, which is not one id below the vocabulary's size, {size}")
        return int(value)  # as an index, true would be a mask

    with reading(folder):
        if config.get("force_bos_token_to_be_generated"):  # the key that came before forced_bos_token_id
            given.setdefault("forced_bos_token_id", given.get("bos_token_id", 0))
        keys = ("pad_token_id", "decoder_start_token_id", "eos_token_id")
        pad, start, eos = (token(key, given.get(key, one)) for key, one in zip(keys, _DEFAULTS[kind], strict=True))
        lead = tuple(token(key, given[key]) for key in given.keys() & {"forced_bos_token_id"})
        bans = [tuple(token("bad_words_ids", one) for one in ids) for ids in given.get("bad_words_ids", ())]
        bans += [(token("suppress_tokens", one),) for one in given.get("suppress_tokens", ())]
    bans = [ids for ids in [*bans, (pad,)] if ids and ids[-1] != eos]  # every hypothesis must be able to end
    tokens, sequences = {ids[0] for ids in bans if len(ids) == 1}, {ids for ids in bans if len(ids) > 1}
    return Vocabulary(size, pad, start, eos, tuple(sorted(tokens)), tuple(sorted(sequences)), lead, bool(lead))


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
    tags = sorted(f"{piece} " for piece in source.id_to_token().values() if re.fullmatch(">>.+<<", piece))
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
