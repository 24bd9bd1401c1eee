"""Recognizing the checkpoints of other toolkits, so that they are rejected by name. Nothing here is unpickled."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nmt.errors import UserError
from nmt.formats.huggingface.files import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES, read_json

_HEAD_BYTES = 4 << 20  # tensors' names come before their data
_TAIL_BYTES = 1 << 18  # a zip file ends with the names of its members
# How files start.
_ZIP, _PICKLE, _SAFETENSORS = rb"PK\x03\x04", rb"\x80[\x02-\x05]", rb'.{4}\0{4}\{"(?!__metadata__":\{"nmt")'
_MARIAN_BINARY, _CTRANSLATE2_BINARY = rb"\x01\0{7}", rb".\0{3}.\0[A-Z]"
_RETRAIN = "train a model on the same data with nmt-train (docs/migrating.md maps the flags)"


class Toolkit(NamedTuple):
    label: str
    start: bytes  # a pattern for the first bytes of its files
    keys: tuple[bytes, ...]  # any of them marks its files among those
    file_name: str | None  # a pattern for its default names
    advice: str = _RETRAIN


_TOOLKITS = [
    Toolkit(
        "a fairseq checkpoint",
        b"|".join([_ZIP, _PICKLE]),
        (b"optimizer_history", b"max_source_positions"),
        r"checkpoint(_best|_last|\d+|_\d+_\d+)\.pt",
    ),
    Toolkit(
        "an OpenNMT-py checkpoint",
        b"|".join([_ZIP, _PICKLE, _SAFETENSORS]),
        (b".make_embedding.", b"src_word_vec_size"),
        r".*_step_\d+\.pt",
    ),
    Toolkit(
        "a Marian model",
        b"|".join([_ZIP, _MARIAN_BINARY]),
        (b"special:model.yml", b"Wemb.npy", b"Wemb\0", b"decoder.yml"),  # the last is in OPUS-MT's archives
        r"model.*\.npz|model(\.intgemm.*)?\.bin",
        f"for an OPUS-MT model give its Hugging Face copy, such as Helsinki-NLP/opus-mt-en-de, or else {_RETRAIN}",
    ),
    Toolkit("an eole checkpoint", _SAFETENSORS, (b'_emb.embeddings.weight"',), r"model\.\d\d\.safetensors"),
    Toolkit(
        "a CTranslate2 model",
        _CTRANSLATE2_BINARY,
        (b"Spec\0", b"TransformerBase\0", b"TransformerBig\0"),
        None,
        f"give the Hugging Face model that it was converted from, if there is one, or else {_RETRAIN}",
    ),
]


def reject_other_toolkits(path: Path) -> None:
    """Raise if `path` is another toolkit's checkpoint, or a folder that has one and no model that nmt reads."""
    files = _candidates(path)
    for file in files:
        if toolkit := _by_content(file):
            raise _error(path, file, toolkit.label, toolkit)
    if not files or (path / CONFIG).exists():  # `load_spec` knows better than a name what such a folder lacks
        return
    for file in files:
        for toolkit in _TOOLKITS:
            if toolkit.file_name and re.fullmatch(toolkit.file_name, file.name):
                raise _error(path, file, f"{toolkit.label}, to judge by its name", toolkit)


def _candidates(path: Path) -> list[Path]:
    """Regular files only, since reading a pipe may block."""
    with suppress(OSError):
        if path.is_file():
            return [path]
        if path.is_dir() and not _has_readable_model(path):
            return sorted(filter(Path.is_file, path.iterdir()))
    return []


def _has_readable_model(folder: Path) -> bool:
    """A run's folder counts, although it may have no weights or no config.json yet."""
    if any(folder.glob("checkpoints/step-*.safetensors")) or (folder / ADAPTER_CONFIG).exists():
        return True
    if not (folder / CONFIG).exists():
        return False
    with suppress(UserError):
        return any((folder / name).exists() for name in WEIGHT_FILES) or "format_version" in read_json(folder / CONFIG)
    return False


def _by_content(path: Path) -> Toolkit | None:
    try:
        with path.open("rb") as file:
            content = file.read(32)
            if toolkits := [toolkit for toolkit in _TOOLKITS if re.match(toolkit.start, content, re.DOTALL)]:
                content += file.read(_HEAD_BYTES)
                file.seek(max(file.tell(), file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                content += file.read(_TAIL_BYTES)
    except OSError:
        return None
    return next((toolkit for toolkit in toolkits if any(key in content for key in toolkit.keys)), None)


def _error(path: Path, file: Path, label: str, toolkit: Toolkit) -> UserError:
    subject = f"{path} is {label}" if file == path else f"{path} holds {file.name}, {label}"
    return UserError(f"{subject}, which nmt cannot load; {toolkit.advice}")
