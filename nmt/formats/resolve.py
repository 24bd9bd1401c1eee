"""From the name that a user gives for a model to its folder.

`runs/ende` is both a path and a hub name. Where it may be a path gone wrong, the hub must neither be told of it nor
answer with a stranger's model, and neither may the cache.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from rapidfuzz.distance import OSA

from nmt.errors import UserError
from nmt.formats.huggingface import hub

HUB_SCHEME = "hf://"
# Owners that are taken for folders: those with one of the first words in them, and those that are one of the second.
_OUTPUT_WORDS = re.compile(
    r"(run|multirun|sweep|out|outdir|output|model|checkpoint|ckpt|exp|experiment|result|log|weight|artifact|snapshot"
    r"|save|saved|trained|finetuned|pretrained|export|backup|workdir|dir|folder|tmp|temp)s?"
)
_FOLDER_NAMES = re.compile(
    r"(data|dataset|work|workspace|scratch|home|mnt|local|cache|build|dist|src|path|project|job|train|training|best"
    r"|final|latest|old|new|baseline|download|document|desktop|content|drive|shared|storage|archive|wandb|mlrun|nmt)s?"
)


def find_model(name: str | Path) -> Path:
    """A local folder, or else a hub name's, which is fetched unless it is in the cache. A Path is always local."""
    return _local_folder(name) or hub.fetch(str(name).removeprefix(HUB_SCHEME))


def find_local(name: str | Path) -> Path | None:
    """What `find_model` gives, if that takes no fetch and is no error."""
    with suppress(OSError, UserError):
        return _local_folder(name)
    return None


def _local_folder(name: str | Path) -> Path | None:
    """None for a hub name that is not in the cache."""
    path = Path(name)
    if isinstance(name, str) and name.startswith(HUB_SCHEME):
        if not hub.is_hub_name(repository := name.removeprefix(HUB_SCHEME)):
            raise UserError(f"{name} is not a hub name; give {HUB_SCHEME}owner/model")
        return hub.cached(repository)
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{name} is a file; give the folder that holds the model")
    missing = f"{name} is not a model folder: it does not exist"
    if not (isinstance(name, str) and hub.is_hub_name(name)):
        raise UserError(f"{missing}; give the out folder of a training run, or a hub name such as google-t5/t5-small")
    for_the_hub = f"for the hub's model of that name, give {HUB_SCHEME}{name}"
    if meant := _nearby_folder(path):
        raise UserError(f"{missing}; did you mean {meant}? Or, {for_the_hub}")
    if os.path.lexists(path.parent) or _is_folder_name(path.parent.name):
        raise UserError(f"{missing} in {Path.cwd()}; check the path, or, {for_the_hub}")
    return hub.cached(name)


def _nearby_folder(path: Path) -> str | None:
    """The same path from a folder further up, or with a slip in its first part."""
    here, owner = Path.cwd(), path.parent.name.casefold()
    candidates = [folder / path for folder in here.parents]
    with suppress(OSError):
        candidates += [one / path.name for one in here.iterdir() if OSA.distance(one.name.casefold(), owner) <= 2]
    return next((os.path.relpath(one) for one in candidates if os.path.isdir(one)), None)  # noqa: PTH112


def _is_folder_name(owner: str) -> bool:
    words = re.findall("[a-z]+", owner.lower())
    return any(map(_OUTPUT_WORDS.fullmatch, words)) or all(map(_FOLDER_NAMES.fullmatch, words))
