"""Resolving a model's name to a folder, either local or from the Hugging Face hub.

`runs/ende` is valid both as a path and as a hub name. If a name may be a mistyped path, it is neither sent to the hub
nor looked up in the cache, so that it does not leak and never loads a stranger's model.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from rapidfuzz.distance import OSA

from nmt.errors import UserError
from nmt.formats.checkpoints import CheckpointManager, is_checkpoint
from nmt.formats.huggingface import hub
from nmt.formats.huggingface.lora import Adapter
from nmt.formats.other_toolkits import reject_other_toolkits

HUB_SCHEME = "hf://"
# The owner in owner/model is a local folder if any of its words is in _OUTPUT_WORDS, or all are in _FOLDER_NAMES.
_OUTPUT_WORDS = re.compile(
    r"(run|multirun|sweep|out|outdir|output|model|checkpoint|ckpt|exp|experiment|result|log|weight|artifact|snapshot"
    r"|save|saved|trained|finetuned|pretrained|export|backup|workdir|dir|folder|tmp|temp)s?"
)
_FOLDER_NAMES = re.compile(
    r"(data|dataset|work|workspace|scratch|home|mnt|local|cache|build|dist|src|path|project|job|train|training|best"
    r"|final|latest|old|new|baseline|download|document|desktop|content|drive|shared|storage|archive|wandb|mlrun|nmt)s?"
)


def find_model(name: str | Path) -> Path:
    """Return a local folder or checkpoint, or else a hub model's, downloading it if needed. A Path is always local."""
    reject_other_toolkits(Path(name))
    return _local_folder(name) or hub.fetch(str(name).removeprefix(HUB_SCHEME))


def find_base_model(adapter: Adapter) -> Path:
    """The model that an adapter was trained on: in its own folder, or else the one that its config names."""
    if adapter.has_base:
        return adapter.folder
    name = str(adapter.config.get("base_model_name_or_path") or "")
    try:
        if not name:
            raise UserError("none is named")
        if re.fullmatch(r"t5-(small|base|large|3b|11b)", name) and not Path(name).exists():  # from before owners
            name = f"google-t5/{name}"
        beside = adapter.folder / name
        return find_model(beside if beside.is_dir() and not Path(name).is_dir() else name)
    except UserError as error:
        raise UserError(
            f"cannot find the base model of the adapter in {adapter.folder} ({error}); set base_model_name_or_path in "
            "its adapter_config.json"
        ) from None


def find_local(name: str | Path) -> Path | None:
    """Like `find_model`, but return None instead of downloading or raising."""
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
    if path.is_dir() or (is_checkpoint(path) and path.is_file()):
        return path
    if is_checkpoint(path) and (kept := [one.name for one in CheckpointManager(path.parent).paths()]):
        raise UserError(f"{name} does not exist; the run has {', '.join(kept)}, and train.keep_checkpoints keeps more")
    if path.exists():
        raise UserError(f"{name} is a file; give the folder that holds the model, or one of its checkpoints")
    missing = f"{name} is not a model folder: it does not exist"
    if not (isinstance(name, str) and hub.is_hub_name(name)):
        raise UserError(f"{missing}; give the out folder of a training run, or a hub name such as google-t5/t5-small")
    hub_hint = f"for the hub's model of that name, give {HUB_SCHEME}{name}"
    if suggestion := _nearby_folder(path):
        raise UserError(f"{missing}; did you mean {suggestion}? Or, {hub_hint}")
    if os.path.lexists(path.parent) or _is_folder_name(path.parent.name):
        raise UserError(f"{missing} in {Path.cwd()}; check the path, or, {hub_hint}")
    return hub.cached(name)


def _nearby_folder(path: Path) -> str | None:
    """Find the same path under a parent folder, or with a typo in its first component."""
    cwd, owner = Path.cwd(), path.parent.name.casefold()
    candidates = [folder / path for folder in cwd.parents]
    with suppress(OSError):
        candidates += [entry / path.name for entry in cwd.iterdir() if OSA.distance(entry.name.casefold(), owner) <= 2]
    return next((os.path.relpath(entry) for entry in candidates if os.path.isdir(entry)), None)  # noqa: PTH112


def _is_folder_name(owner: str) -> bool:
    words = re.findall("[a-z]+", owner.lower())
    return any(map(_OUTPUT_WORDS.fullmatch, words)) or all(map(_FOLDER_NAMES.fullmatch, words))
