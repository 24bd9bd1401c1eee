"""Checksums of stored files. They are against damage, not forgery, so they are CRC-32, which reads gigabytes a second.

A file from a release that wrote no checksums has none, and opens unchecked.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nmt.errors import DamagedFileError
from nmt.io.files import parse_versioned, write_json

_KEY = "checksum"
_BLOCK = 1 << 20


def checksum(parts: Iterable[Any]) -> str:
    """Of buffers, end to end."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return f"crc32:{value:08x}"


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(iter(lambda: file.read(_BLOCK), b""))


def file_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_checksum(folder / name) for name in names}


def verify_files(folder: Path, checksums: Mapping[str, str], cure: str) -> None:
    for name, expected in checksums.items():
        if not (path := folder / name).is_file():
            raise DamagedFileError(f"{path} is missing; {cure}")
        if file_checksum(path) != expected:
            raise DamagedFileError(f"{path} is damaged: it does not match its checksum; {cure}")


def write_manifest(path: Path, content: Mapping[str, Any]) -> None:
    """A JSON object that has a `format_version`, with a checksum of itself."""
    write_json(path, {_KEY: _json_checksum(content), **content})  # first, so that its line can be taken out


def read_manifest(path: Path, newest: int, cure: str) -> dict[str, Any]:
    try:
        content = parse_versioned(path.read_bytes(), path, newest)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}; {cure}") from None
    if (stored := content.pop(_KEY, None)) and stored != _json_checksum(content):
        raise DamagedFileError(f"{path} is damaged: it does not match its checksum; {cure}")
    return content


def _json_checksum(content: Mapping[str, Any]) -> str:
    """Line ends, indentation and the order of keys do not count."""
    return checksum([json.dumps(content, sort_keys=True).encode()])
