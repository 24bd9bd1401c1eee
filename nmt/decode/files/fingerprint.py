"""Everything that an output depends on. Work is reused, or shared between ranks, only if all of it is the same."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any
from uuid import uuid4

from nmt.decode.config import TranslateConfig
from nmt.decode.files.inputs import Contents, input_paths
from nmt.errors import UserError
from nmt.formats.stored_model import StoredModel
from nmt.io.checksums import file_checksum
from nmt.io.lines import is_rereadable
from nmt.io.pairs import table_suffix
from nmt.io.tensors import tensors_checksum
from nmt.models.custom.code_digest import code_digest
from nmt.models.custom.config import CustomConfig
from nmt.options import walk_options
from nmt.version import __version__

Fingerprint = dict[str, dict[str, Any]]  # as JSON: the "options", and the checksums of the "files" of each option

_IGNORED_OPTIONS = ("devices", "batch_size", "batch_tokens", "allow_code")  # at most, these change rounding


def read_stamps(config: TranslateConfig) -> dict[str, int]:
    """The modification time of each input file."""
    return {path: Path(path).stat().st_mtime_ns for _, path in input_paths(config) if is_rereadable(path)}


def make_fingerprint(
    config: TranslateConfig, contents: Contents, models: Sequence[StoredModel], stamps: dict[str, int]
) -> Fingerprint:
    """`stamps` are from before any file was read. Paths are left out, since they may differ between machines."""
    options = {
        option: value
        for option, spec, value in walk_options(config)
        if not spec.metadata.get("is_path") and option not in _IGNORED_OPTIONS
    }
    files: dict[str, Any] = {"model": list(map(_model_checksum, models)), **contents.digests}
    for option, path in input_paths(config):
        if option not in contents.digests:
            files.setdefault(option, []).append([table_suffix(path), _path_checksums(Path(path))])
    edited = {path for path, stamp in read_stamps(config).items() if stamps.get(path, stamp) != stamp}
    # What was read from such a file is unknown, so no other run may match.
    files |= {option: uuid4().hex for option, path in input_paths(config) if path in edited}
    return json.loads(json.dumps({"options": {"nmt's version": __version__, **options}, "files": files}))


def describe_differences(first: Fingerprint, second: Fingerprint) -> str:
    """How the second differs from the first. Empty if it does not."""

    def changes(part: str) -> list[tuple[str, Any, Any]]:
        pairs = ((name, first[part].get(name), second[part].get(name)) for name in first[part] | second[part])
        return [(name, old, new) for name, old, new in pairs if old != new]

    def show(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    options = [f"{name} is {show(new)} instead of {show(old)}" for name, old, new in changes("options")]
    return ", and ".join([*options, *(f"the contents of {name} differ" for name, *_ in changes("files"))])


def _path_checksums(path: Path) -> dict[str, str]:
    """Of a file, or a folder's files. Hidden ones are left out, as they may be this run's own unfinished output."""
    files = {file.relative_to(path): file for file in (path, *path.rglob("*")) if file.is_file()}
    visible = (name for name in files if not any(part.startswith(".") for part in name.parts))
    return {name.as_posix(): file_checksum(files[name]) for name in visible}


def _model_checksum(model: StoredModel) -> str:
    """Of what was loaded, and not of the folder, which may have logs, or refer to a base model elsewhere."""
    spec = model.spec
    described = {one.name: repr(getattr(spec, one.name)) for one in fields(spec) if one.compare}
    described["tokenizers"] = spec.tokenizers.digest()
    if isinstance(spec.config, CustomConfig):
        described["code_digest"] = str(code_digest(type(spec.build_empty())))
    try:
        return tensors_checksum(model.open(), described)
    except UserError:  # a running nmt-train has just replaced the weights, so no other run can have the same
        return uuid4().hex
