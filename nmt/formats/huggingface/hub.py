"""Downloading checkpoints from the Hugging Face hub, and finding them in its cache."""

import re
from collections.abc import Callable
from pathlib import Path

from nmt.data.tokenizers.imported import NEEDS_EXTRA
from nmt.errors import UserError
from nmt.formats.huggingface import files
from nmt.formats.huggingface.families import FAMILIES, find_family
from nmt.formats.huggingface.lora import Adapter, is_adapter
from nmt.log import log


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def cached(name: str) -> Path | None:
    """The cached folder, if it is complete. Weights are downloaded last, so they imply all the optional files."""
    try:
        from huggingface_hub.constants import HF_HUB_CACHE  # its own cache lookup takes 0.2 s to import

        repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        if is_adapter(folder) and not Adapter(folder).has_base:
            return Adapter(folder).weight_file().parent
        find_family(files.read_json(folder / files.CONFIG), name).find_tokenizer(folder)
        return folder if all(file.is_file() for file in files.weight_files(folder)) else None
    except (ImportError, OSError, UserError):
        return None


def fetch(name: str) -> Path:
    """Download only the files that nmt reads. For an unsupported architecture, that is just config.json."""
    if not (config := _download(name, files.CONFIG) or _download(name, files.ADAPTER_CONFIG)):
        raise UserError(f"{name} on the hub has no {files.CONFIG}, so it is not a model that nmt loads")
    folder, fields = config.parent, files.read_json(config)
    families = [find_family(fields, name)] if config.name == files.CONFIG else FAMILIES.values()

    def get(file: str) -> bool:
        return bool(_download(name, file, revision=folder.name))  # all files come from the config's commit

    adapter = Adapter(folder) if get(files.ADAPTER_CONFIG) else None
    log.info(f"Fetching {name} from the hub.")
    foreign = [file for family in families for file in family.foreign_tokenizers]
    for file in (files.GENERATION_CONFIG, files.TOKENIZER_CONFIG, *foreign):
        get(file)
    _fetch_tokenizer(get, folder, [names for family in families for names in family.tokenizer_files])
    if adapter:
        any(map(get, files.ADAPTER_FILES))
    if config.name == files.CONFIG and any(map(get, files.WEIGHT_FILES)):
        for shard in files.weight_files(folder):
            get(shard.name)
    return folder


def _fetch_tokenizer(get: Callable[[str], bool], folder: Path, alternatives: list[tuple[str, ...]]) -> None:
    if next((names for names in dict.fromkeys(alternatives) if all(map(get, names))), None) != ("tokenizer.json",):
        for file in (files.ADDED_TOKENS, files.SPECIAL_TOKENS_MAP):
            get(file)
    if files.read_json(folder / files.TOKENIZER_CONFIG, is_optional=True).get("separate_vocabs"):
        get(files.TARGET_VOCAB)


def _download(name: str, file: str, revision: str | None = None) -> Path | None:
    """None if the checkpoint has no such file."""
    try:
        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError
    except ImportError:
        raise UserError(f"there is no folder {name}, and a hub name needs huggingface_hub, {NEEDS_EXTRA}") from None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # its HTTP error classes differ between releases
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        # A mirror may not say what it did not find. With a revision, the repository is known to exist.
        if revision and getattr(getattr(error.__cause__ or error, "response", None), "status_code", None) == 404:
            return None
        if constants.HF_HUB_OFFLINE:
            message = f"there is no folder {name}, and it is not in the cache; unset HF_HUB_OFFLINE to fetch it"
        elif isinstance(error, GatedRepoError):
            message = f"{name} is gated ({_cause(error)}); accept its terms on its page on the hub, and set HF_TOKEN"
        else:
            message = f"there is no folder {name}, and downloading its {file} from the hub failed ({_cause(error)}); "
            message += "check the name, the network, and HF_TOKEN if the model is private"
        raise UserError(message) from None


def _cause(error: Exception) -> str:
    """The hub's own explanation, if it gave one."""
    message = getattr(error, "server_message", None) or getattr(error.__cause__, "server_message", None)
    cause = message or str(error.__cause__ or error).strip().partition("\n")[0].removesuffix(": None.")
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", cause).split())[:400]
