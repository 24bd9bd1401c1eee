"""Which of a folder's files are translated, which are copied, and where each goes."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nmt.documents.formats import FORMATS, format_of
from nmt.errors import UserError
from nmt.io.files import atomic_path, catch_write_errors, remove_partial_files
from nmt.io.lines import STANDARD_STREAM, open_raw
from nmt.log import log


class File(NamedTuple):
    input: str
    output: str
    format: str | None  # None if it is copied


def list_folder(input: str, output: str, input_format: str) -> list[File]:
    """An `input_format` other than auto selects the files to translate, by their suffixes."""
    if input_format not in ("auto", *FORMATS):
        raise UserError(f"input_format={input_format} reads one file, and {input} is a folder; give input=FILE")
    if output == STANDARD_STREAM or (Path(output).exists() and not Path(output).is_dir()):
        raise UserError(f"{input} is a folder, so output must be one too; give output=FOLDER")
    wanted, real_output = list(FORMATS) if input_format == "auto" else [input_format], os.path.realpath(output)
    files = []
    for path in _walk(Path(input)):
        # Nothing tells an earlier run's outputs from sources, so none may be there.
        if Path(os.path.realpath(path)).is_relative_to(real_output):
            raise UserError(f"output={output} holds the input {path}; choose a folder beside {input}")
        format = format_of(path.name)
        files.append(File(str(path), str(output / path.relative_to(input)), format if format in wanted else None))
    if not any(file.format for file in files):
        suffixes = ", ".join(suffix for name in wanted for suffix in FORMATS[name].suffixes)
        raise UserError(f"{input} has no file to translate; their names must end in {suffixes}")
    return files


def make_output_folders(files: list[File]) -> None:
    for folder in dict.fromkeys(Path(file.output).parent for file in files):
        with catch_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder, "*")


def copy(file: File) -> None:
    with open_raw(file.input) as source, atomic_path(Path(file.output)) as partial, partial.open("wb") as destination:
        shutil.copyfileobj(source, destination)


def _walk(folder: Path) -> Iterator[Path]:
    """Hidden names, such as .git, are left out. Links to files are followed, and links to folders are not."""

    def fail(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    hidden = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        for path in (Path(parent, name) for name in sorted([*folders, *names])):
            if path.name.startswith("."):
                hidden.append(path)
            elif path.is_file():
                yield path
            elif path.is_symlink() or not path.is_dir():
                log.warning(f"Skipping {path}, which is {'a link to a folder' if path.is_dir() else 'not a file'}.")
        folders[:] = sorted(name for name in folders if not name.startswith("."))
    if hidden:
        log.info(f"Skipping {len(hidden):,} hidden file(s) or folder(s), such as {hidden[0]}.")
