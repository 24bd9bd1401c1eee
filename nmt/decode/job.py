"""Translating a file or a pipe: all that `nmt-translate` does."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, combinations
from pathlib import Path
from typing import IO

from tqdm import tqdm
from xopen import xopen

from nmt.data.lines import STANDARD_STREAM, is_rereadable, read_lines
from nmt.decode.config import TranslateConfig
from nmt.decode.formats import Formatter
from nmt.decode.pipeline import search_windows
from nmt.decode.windows import full_windows, prompt_windows
from nmt.decode.workers import Workers, load_workers
from nmt.errors import UserError
from nmt.files import atomic_path
from nmt.models.folder import ModelSpec
from nmt.ops.allocator import retain_freed_memory


def translate_file(config: TranslateConfig) -> None:
    if not config.model:
        raise UserError("give model=FOLDER, the out folder of a training run, or a hub name")
    _check_distinct({"input": config.input, "output": config.output, "stats": config.stats})
    spec, workers = load_workers(config.model, config.devices, config.precision, config.allow_code)
    retain_freed_memory()
    with closing(workers), ExitStack() as files:
        stats = files.enter_context(_open_output(config.stats)) if config.stats else None
        counts = _translate_lines(spec, workers, config, files.enter_context(_open_output(config.output)))
        if stats:
            stats.write(json.dumps(counts) + "\n")


def _translate_lines(spec: ModelSpec, workers: Workers, config: TranslateConfig, output: IO[str]) -> dict[str, float]:
    is_file, started = is_rereadable(config.input), time.perf_counter()
    # Reading a file through first finds a bad line at once, not hours in.
    total = sum(1 for _ in read_lines(config.input, config.encoding)) if is_file else None
    windows = (full_windows if is_file else prompt_windows)(read_lines(config.input, config.encoding))
    first: list[str] | None = []
    while first == []:
        workers.check()
        first = next(windows, None)
    if not is_file:
        started = time.perf_counter()  # waiting for a pipe's first line is not our time
    render = Formatter(config, spec.corrects or config.asks_for_edits, output.isatty())
    sentences = tokens = 0
    with (
        tqdm(total=total, unit=" lines", leave=False, disable=output.isatty() or not sys.stderr.isatty()) as bar,
        closing(search_windows(chain([first or []], windows), spec, workers, config)) as results,
    ):
        for window in results:
            for hypotheses in window:
                sentences += 1
                tokens += len(hypotheses[0].tokens)
                output.write(render(hypotheses, sentences))
            output.flush()
            bar.update(len(window))
    return {"sentences": sentences, "target_tokens": tokens, "seconds": time.perf_counter() - started}


def _is_stream(name: str) -> bool:
    """Pipes and devices cannot be replaced. Nor can /dev/stdout, even where it leads to a file."""
    path = Path(name)
    return (
        name == STANDARD_STREAM or name.startswith(("/dev/std", "/dev/fd/")) or (path.exists() and not path.is_file())
    )


def _check_distinct(names: dict[str, str | None]) -> None:
    redirected = {"input": "/dev/stdin", "output": "/dev/stdout"}  # these lead to the file in `< file`
    paths = {
        key: Path(redirected.get(key, name) if name == STANDARD_STREAM else name) for key, name in names.items() if name
    }
    files = [(key, path.resolve()) for key, path in paths.items() if path.is_file() or not path.exists()]
    for (key, path), (other_key, other) in combinations(files, 2):
        if path == other:
            raise UserError(f"{other_key} is the same file as {key}, {path}; choose another {other_key}")


@contextmanager
def _open_output(name: str) -> Iterator[IO[str]]:
    """A file is replaced only once it is whole."""
    if _is_stream(name):
        with xopen(name, "at", encoding="utf-8", newline="\n", threads=0) as file:
            yield file
    elif not Path(name).parent.is_dir():
        raise UserError(f"cannot write {name}: there is no folder {Path(name).parent}")
    else:
        with (
            atomic_path(Path(name)) as partial,
            xopen(partial, "wt", encoding="utf-8", newline="\n", threads=0) as file,
        ):
            yield file
