"""Checksums of stored files. They detect damage, not tampering, so CRC-32 is enough, and it is fast.

Files from releases that wrote no checksums open unchecked.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nmt.errors import DamagedFileError
from nmt.io.files import parse_versioned, write_json

_KEY = "checksum"
_BLOCK_BYTES = 1 << 20


def checksum(parts: Iterable[Any]) -> str:
    """The CRC-32 of the concatenated buffers."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return f"crc32:{value:08x}"


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(iter(lambda: file.read(_BLOCK_BYTES), b""))


def file_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_checksum(folder / name) for name in names}


def verify_files(folder: Path, checksums: Mapping[str, str], hint: str) -> None:
    for name, expected in checksums.items():
        if not (path := folder / name).is_file():
            raise DamagedFileError(f"{path} is missing; {hint}")
        if file_checksum(path) != expected:
            raise DamagedFileError(f"{path} is damaged: it does not match its checksum; {hint}")


def write_manifest(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON object that has a `format_version`, and add its own checksum."""
    write_json(path, {_KEY: _json_checksum(content), **content})  # first, so that its line is easy to delete


def read_manifest(path: Path, max_version: int, hint: str) -> dict[str, Any]:
    try:
        content = parse_versioned(path.read_bytes(), path, max_version)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}; {hint}") from None
    if (stored := content.pop(_KEY, None)) and stored != _json_checksum(content):
        raise DamagedFileError(f"{path} is damaged: it does not match its checksum; {hint}")
    return content


def _json_checksum(content: Mapping[str, Any]) -> str:
    """Ignores line endings, indentation and key order."""
    return checksum([json.dumps(content, sort_keys=True).encode()])
