"""What the families share: reading a checkpoint as the config, tokenizers and weights of our Transformer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.errors import UserError
from nmt.formats.huggingface import files, tokenizers, weights
from nmt.formats.huggingface.files import blame
from nmt.formats.huggingface.lora import Adapter
from nmt.formats.huggingface.weights import Stored, WeightMap
from nmt.formats.usage import Usage
from nmt.models.config import TransformerConfig, config_from_json

_TRAINED_LENGTH = 512  # every family was trained on at least this many positions
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_python": "gelu", "silu": "swish", "swish": "swish"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


class Loader(ABC):
    """Reads one checkpoint. A family sets the class variables, and implements the abstract methods."""

    name: ClassVar[str]
    classes: ClassVar[tuple[str, ...]]  # the accepted values of "architectures"; exporting writes the first
    tokenizer_files: ClassVar[tuple[tuple[str, ...], ...]]  # alternatives; the first complete one is read
    special_ids: ClassVar[tuple[int, int, int]]  # transformers' defaults for pad, decoder start and EOS
    foreign_tokenizers: ClassVar[tuple[str, ...]] = ()  # the code of models that need more than this family's tokenizer
    weight_prefix: ClassVar[str] = ""  # of the stored names, except the head's
    has_output_bias: ClassVar[bool] = False

    def __init__(self, folder: Path, config: dict[str, Any], adapter: Adapter | None = None) -> None:
        """An adapter's own tokenizer and generation options take the place of its base model's."""
        self.folder, self.tokenizer_folder, self.config = folder, folder, self.with_defaults(config)
        if code := next((name for name in self.foreign_tokenizers if (folder / name).exists()), None):
            raise UserError(f"{folder} has a tokenizer of its own in {code}, and nmt runs no code from a checkpoint")
        with suppress(UserError):
            if adapter and self.find_tokenizer(adapter.folder):
                self.tokenizer_folder = adapter.folder
        weight_paths, self.tokenizer_names = files.weight_files(folder), self.find_tokenizer(self.tokenizer_folder)
        files.reject_lfs_pointers([*weight_paths, *(self.tokenizer_folder / name for name in self.tokenizer_names)])
        self.stored, self._has_adapter = files.open_weights(folder), adapter is not None
        self.generation_config = files.read_json(folder / files.GENERATION_CONFIG, is_optional=True)
        self.tokenizer_config = files.read_json(self.tokenizer_folder / files.TOKENIZER_CONFIG, is_optional=True)
        if adapter:
            self.stored = adapter.merge(self.stored)
            self.generation_config |= files.read_json(adapter.folder / files.GENERATION_CONFIG, is_optional=True)

    @classmethod
    def with_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Fill in the fields of config.json whose defaults are not those of the base class's family."""
        return fields

    @classmethod
    @abstractmethod
    def model_options(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Map config.json to options of `TransformerConfig`. A missing field has transformers' default."""

    @classmethod
    @abstractmethod
    def config_fields(cls, config: TransformerConfig) -> dict[str, Any]:
        """The inverse of `model_options`, for exporting. It leaves out what the family cannot express."""

    @classmethod
    @abstractmethod
    def stack_modules(cls, config: TransformerConfig, stack: str, layers: int) -> Iterator[WeightMap]:
        """Map the modules of the "encoder" or the "decoder". The names have no ".weight" or ".bias"."""

    def read_tokenizers(self, source_size: int, target: Vocabulary) -> Tokenizers:
        """By default, read tokenizer.json, or else vocab.json and merges.txt."""
        if "merges.txt" in self.tokenizer_names:
            rules = tokenizers.bpe_as_json(self.tokenizer_folder, self.tokenizer_config)
        else:
            rules = files.read_json(self.tokenizer_folder / "tokenizer.json")
        first, second = tokenizers.from_json(rules, target)
        return Tokenizers(first, second, share_ids=first is not second)

    @abstractmethod
    def usage(self, source: Tokenizer) -> Usage:
        """What input the model expects. `task_usage` reads that from the usual fields of config.json."""

    @classmethod
    def find_tokenizer(cls, folder: Path) -> tuple[str, ...]:
        for names in cls.tokenizer_files:
            if all((folder / name).is_file() for name in names):
                return names
        choices = ", or ".join(" and ".join(names) for names in cls.tokenizer_files)
        raise UserError(f"{folder} has no tokenizer; it needs {choices}")

    def read_spec(self) -> tuple[TransformerConfig, Tokenizers, int, Usage]:
        """Return the config, the tokenizers, the maximum input length and the usage."""
        folder, stored = self.folder, self.stored
        with blame(folder):
            may_untie = {"tie_word_embeddings": False} if self._has_adapter else {}
            tying = weights.tying_options(folder, self.config | may_untie, stored)
        with blame(folder / files.CONFIG):
            config = config_from_json(TransformerConfig, self.model_options(self.config) | tying)
        sizes = [len(stored[name]) for name in weights.embedding_names(stored, config.shared_embeddings)]
        with blame(folder):
            target = self.target_vocabulary(sizes[1])
        with blame(self.tokenizer_folder / ("" if self.tokenizer_names[1:] else self.tokenizer_names[0])):
            pair = self.read_tokenizers(sizes[0], target)
        with blame(folder / files.CONFIG):
            usage = self.usage(pair.source)
        # Learned positions also limit the output, which needs room to be longer than its source.
        max_length = min(_TRAINED_LENGTH, (config.position_limit or 2 * _TRAINED_LENGTH) // 2)
        return config, pair, max(max_length - 1, 1), usage

    def open_weights(self, config: TransformerConfig, pair: Tokenizers) -> Stored:
        maps = [*weights.embedding_maps(self.stored, config, pair), *self.weight_maps(config)]
        return weights.convert(self.folder, self.stored, maps)

    @classmethod
    def weight_maps(cls, config: TransformerConfig) -> Iterator[WeightMap]:
        for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
            for ours, theirs, shape, _ in cls.stack_modules(config, stack, layers):
                yield WeightMap(f"{ours}.weight", [f"{name}.weight" for name in theirs], shape)
                if config.bias:
                    yield WeightMap(f"{ours}.bias", [f"{name}.bias" for name in theirs], shape[:1])

    def task_usage(self, needs_prefix: bool, summarises: bool = False) -> Usage:
        """Take the source prefixes from task_specific_params. Only a summarizer sets a minimum output length."""
        summarises = ((self.config | self.generation_config).get("min_length") or 0) > 1 or summarises
        tasks = (self.config.get("task_specific_params") or {}).values()
        prefixes = tuple(task["prefix"] for task in tasks if str(task.get("prefix") or "").strip())
        if prefixes and needs_prefix:
            return Usage(source_lang="en", split_sentences=not summarises, summarises=summarises, tags=prefixes)
        return Usage(split_sentences=not summarises, summarises=summarises, inherited_tags=prefixes)

    def target_vocabulary(self, size: int) -> Vocabulary:
        """Read the special and suppressed tokens. Other generation options, such as min_length, are not applied."""
        items = [*self.config.items(), *self.generation_config.items()]
        options = {key: value for key, value in items if value is not None}

        def token(key: str, value: Any) -> int:
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
            if not (isinstance(value, int) and 0 <= value < size):
                raise ValueError(f"{key} holds {value!r}, which is not one id below the vocabulary's size, {size}")
            return int(value)  # True would index as a mask

        if self.config.get("force_bos_token_to_be_generated"):  # the older form of forced_bos_token_id
            options.setdefault("forced_bos_token_id", options.get("bos_token_id", 0))
        defaults = zip(("pad_token_id", "decoder_start_token_id", "eos_token_id"), self.special_ids, strict=True)
        pad, start, eos = (token(key, options.get(key, default)) for key, default in defaults)
        forced_bos = tuple(token(key, options[key]) for key in options.keys() & {"forced_bos_token_id"})
        bad = [tuple(token("bad_words_ids", value) for value in ids) for ids in options.get("bad_words_ids", ())]
        bad += [(token("suppress_tokens", value),) for value in options.get("suppress_tokens", ())]
        bad = sorted({ids for ids in [*bad, (pad,)] if ids and ids[-1] != eos})  # every hypothesis must be able to end
        tokens, sequences = tuple(ids[0] for ids in bad if len(ids) == 1), tuple(ids for ids in bad if len(ids) > 1)
        return Vocabulary(size, pad, start, eos, tokens, sequences, forced_bos, bool(forced_bos))


def activation(name: str) -> str:
    """Map transformers' name of an activation to ours."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def activation_name(ours: str) -> str:
    return next(name for name, value in _ACTIVATIONS.items() if value == ours)
