"""A checkpoint by its name on the Hugging Face hub: from the cache if it is whole there, else fetched."""

import re
from pathlib import Path

from nmt.data.tokenizers.imported import NEEDS_EXTRA
from nmt.errors import UserError
from nmt.formats.huggingface import files as layout
from nmt.log import log


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def cached(name: str) -> Path | None:
    """Weights are fetched last, so with them there is every optional file that the checkpoint has."""
    try:
        from huggingface_hub.constants import HF_HUB_CACHE  # its own look-up takes a fifth of a second to import

        repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        layout.tokenizer_files(folder, layout.family(layout.read_json(folder / layout.CONFIG), name))
        return folder if all(file.is_file() for file in layout.weight_files(folder)) else None
    except (ImportError, OSError, UserError):
        return None


def fetch(name: str) -> Path:
    """Only the files that are read, and none beyond the config of an architecture that is refused."""
    if not (config := _download(name, layout.CONFIG)):
        raise UserError(f"{name} on the hub has no {layout.CONFIG}, so it is not a model that nmt loads")
    folder, kind = config.parent, layout.family(layout.read_json(config), name)

    def has(file: str) -> bool:
        return bool(_download(name, file, revision=folder.name))  # all files come from the config's commit

    has(layout.ADAPTER_CONFIG)
    layout.refuse_adapter(folder, name)
    log.info(f"Fetching {name} from the hub.")
    for file in (layout.GENERATION_CONFIG, layout.TOKENIZER_CONFIG):
        has(file)
    for files in layout.TOKENIZER_FILES[kind]:
        if all(map(has, files)):
            break
    if "tokenizer.json" not in layout.tokenizer_files(folder, kind):
        has(layout.ADDED_TOKENS)
    if layout.read_json(folder / layout.TOKENIZER_CONFIG, is_optional=True).get("separate_vocabs"):
        has(layout.TARGET_VOCAB)
    any(map(has, layout.WEIGHT_FILES))
    for shard in layout.weight_files(folder):
        has(shard.name)
    return folder


def _download(name: str, file: str, revision: str | None = None) -> Path | None:
    """None if the checkpoint has no such file."""
    try:
        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError
    except ImportError:
        raise UserError(f"there is no folder {name}, and a hub name needs huggingface_hub, {NEEDS_EXTRA}") from None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the classes of its HTTP client's errors differ from one release to the next
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        # A mirror may not say what it did not find. With a revision, the repository is known to be there.
        if revision and getattr(getattr(error.__cause__ or error, "response", None), "status_code", None) == 404:
            return None
        if constants.HF_HUB_OFFLINE:
            raise UserError(
                f"there is no folder {name}, and it is not in the cache; unset HF_HUB_OFFLINE to fetch it"
            ) from None
        if isinstance(error, GatedRepoError):
            raise UserError(
                f"{name} is gated ({_cause(error)}); accept its terms on its page on the hub, and set HF_TOKEN"
            ) from None
        raise UserError(
            f"there is no folder {name}, and the hub did not give its {file} ({_cause(error)}); "
            "check the name, the network, and HF_TOKEN if the model is private"
        ) from None


def _cause(error: Exception) -> str:
    """The hub's own explanation, if it gave one."""
    said = getattr(error, "server_message", None) or getattr(error.__cause__, "server_message", None)
    cause = said or str(error.__cause__ or error).strip().partition("\n")[0].removesuffix(": None.")
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", cause).split())[:400]
