"""All of a checkpoint but its weights, in our terms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nmt.data.tokenizer import Tokenizers
from nmt.models.config import TransformerConfig, stored_config
from nmt.models.pretrained.layout import (
    CONFIG,
    family,
    reading,
    refuse_adapter,
    refuse_pointers,
    tokenizer_files,
    weight_files,
)
from nmt.models.pretrained.settings import layer_settings, table_names, table_settings
from nmt.models.pretrained.special import target_vocabulary
from nmt.models.pretrained.stored import StoredTensors
from nmt.models.pretrained.tokenizing import read_tokenizers
from nmt.models.pretrained.usage import read_usage
from nmt.models.usage import Usage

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
        config = stored_config(TransformerConfig, layer_settings(kind, given) | tying)
    source_size, target_size = (len(stored.tensors[name]) for name in table_names(stored, config.shared_embeddings))
    tokenizers = read_tokenizers(folder, kind, source_size, target_vocabulary(folder, kind, given, target_size))
    with reading(folder / CONFIG):
        usage = read_usage(folder, kind, given, tokenizers.source, stored)
    # Learned positions also bound the output, which must have room to be longer than its source.
    longest = min(_USUAL_POSITIONS, (config.most_positions or 2 * _USUAL_POSITIONS) // 2)
    return config, tokenizers, max(longest - 1, 1), usage, [tensor.shape for tensor in stored.tensors.values()]
