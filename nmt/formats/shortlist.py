"""The shortlist file: a model's frequent target tokens, and the likely translations of each source token."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import DamagedFileError, UserError
from nmt.io.tensors import load_tensors, write_tensors

SHORTLIST = "shortlist.safetensors"  # its name in a model folder
FORMAT_VERSION = 1
_ARRAYS = ("frequent", "candidates", "offsets")
_HINT = "shortlist takes a file that nmt-shortlist has learnt from a corpus or from text"


@dataclass(frozen=True, eq=False)
class Shortlist:
    frequent: np.ndarray  # target tokens
    candidates: np.ndarray  # the other target tokens for each source token in turn, the likeliest first
    offsets: np.ndarray  # [source vocabulary + 1]: where each source token's candidates start
    directions: tuple[str, ...]  # of the text that it was learnt from, as `direction_name` gives them
    vocabularies: str  # their `vocabulary_digest`

    def save(self, path: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "directions": self.directions, "vocabularies": self.vocabularies}
        write_tensors(path, {name: torch.from_numpy(getattr(self, name)).int() for name in _ARRAYS}, header)

    @classmethod
    def load(cls, path: Path, tokenizers: Tokenizers) -> "Shortlist":
        """Read a shortlist, and check that it is for these tokenizers."""
        tensors, header = load_tensors(path, _HINT)
        if tensors.keys() != set(_ARRAYS) or not isinstance(version := header.get("format_version"), int):
            raise UserError(f"{path} is not a shortlist; {_HINT}")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, which a newer nmt wrote; upgrade nmt")
        if header.get("vocabularies") != (digest := vocabulary_digest(tokenizers)):
            raise UserError(
                f"{path} is for a model with another vocabulary; learn one for this model with nmt-shortlist"
            )
        frequent, candidates, offsets = (tensors[name].long().flatten().numpy() for name in _ARRAYS)
        tokens = np.concatenate([frequent, candidates])  # the kernels do not check them
        are_tokens = ((tokens >= 0) & (tokens < tokenizers.target.vocabulary.size)).all()
        if not (are_tokens and len(offsets) == tokenizers.source.vocabulary.size + 1):
            raise DamagedFileError(f"{path} is damaged: its tokens do not fit the vocabulary; learn it again")
        return cls(frequent, candidates, offsets, tuple(map(str, header.get("directions", ()))), digest)


def check_shortlist_output(name: str | Path) -> None:
    """Only another shortlist may be replaced."""
    path = Path(name)
    if not path.parent.is_dir():
        raise UserError(f"cannot write {name}: there is no folder {path.parent}")
    if path.exists() and path.name != SHORTLIST and not _is_shortlist(path):
        raise UserError(f"{name} exists, and is not a shortlist; choose another output")


def _is_shortlist(path: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return set(file.keys()) == set(_ARRAYS)
    return False


def direction_name(source_prefix: str, languages: tuple[str, ...]) -> str:
    """What tells a multilingual model which language to write: its source tag, and any language tokens."""
    return " ".join([*source_prefix.split(), *languages])


def vocabulary_digest(tokenizers: Tokenizers) -> str:
    """It depends only on the ids of the tokens, and not on how the tokenizers are stored."""
    tokens = [sorted(side.id_to_token().items()) for side in (tokenizers.source, tokenizers.target)]
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]
