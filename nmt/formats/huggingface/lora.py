"""Merging a PEFT LoRA adapter into its base model's weights, as they are read."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nmt.errors import UserError
from nmt.formats.huggingface import files
from nmt.formats.huggingface.files import blame
from nmt.formats.huggingface.weights import SHARED, TIED_NAMES
from nmt.io.lazy_tensors import LazyTensor

_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
_WRAPPERS = re.compile(r"^base_model\.model\.(model\.)?|\.base_layer(?=\.)|\.modules_to_save(?=\.)")
# These options change the model in ways that the adapter's tensors do not show.
_UNSUPPORTED = (
    *("layer_replication", "alora_invocation_tokens", "trainable_token_indices", "target_parameters"),
    *("use_qalora", "arrow_config"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # values of init_lora_weights


def is_adapter(folder: Path) -> bool:
    return (folder / files.ADAPTER_CONFIG).is_file()


class Adapter:
    """LoRA, with or without rsLoRA's scaling and DoRA's magnitudes, and any modules that were saved whole."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, files.read_json(folder / files.ADAPTER_CONFIG)
        kind, init = str(self.config.get("peft_type")), str(self.config.get("init_lora_weights"))
        unsupported = [f"peft_type={kind}"] * (kind.upper() != "LORA") + [*filter(self.config.get, _UNSUPPORTED)]
        unsupported += [f"init_lora_weights={init}"] * init.lower().startswith(_CHANGES_BASE)
        if unsupported:
            raise UserError(
                f"the adapter in {folder} has {unsupported[0]}, which nmt cannot merge; use PEFT's merge_and_unload(), "
                "and save the model and its tokenizer in a new folder"
            )

    @property
    def has_base(self) -> bool:
        """Whether the base model is in the adapter's own folder."""
        return any((self.folder / name).is_file() for name in files.WEIGHT_FILES)

    def weight_file(self) -> Path:
        paths = [self.folder / name for name in files.ADAPTER_FILES]
        if not (path := next(filter(Path.is_file, paths), None)):
            raise UserError(f"{self.folder} has no adapter weights; it needs {' or '.join(files.ADAPTER_FILES)}")
        return path

    def merge(self, base: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """An adapter on one of the tied tables changes only that one, as it did in training."""
        files.reject_lfs_pointers([path := self.weight_file()])
        whole, layers = {}, dict[str, dict[str, Tensor]]()
        stored = files.open_file(path)
        for stored_name in sorted(stored, key=lambda name: ".modules_to_save." in name):  # a trained copy wins
            tensor = stored[stored_name]
            if found := _PART.fullmatch(name := _WRAPPERS.sub("", stored_name)):
                layers.setdefault(found[1], {})[found[2]] = tensor.load().float()
            elif ".original_module." not in name:
                whole[name] = tensor
        merged = base | whole
        if table := next(filter(None, map(base.get, TIED_NAMES)), None):  # the adapter's is larger if tokens were added
            tied = [name for name in TIED_NAMES if name not in base or base[name].equals(table)]
            merged = base | dict.fromkeys(tied, whole.get(SHARED, table)) | whole
        with blame(path):
            for module, parts in layers.items():
                if not (weight := merged.get(f"{module}.weight")):
                    raise UserError(f"the adapter in {self.folder} is for another model: its base has no {module}")
                scale = self._scale(module, len(parts["A"]))
                merged[f"{module}.weight"] = self._merge_layer(module, weight, parts, scale)
                if "B.bias" in parts:
                    merged[f"{module}.bias"] = LazyTensor.of(merged[f"{module}.bias"].load() + scale * parts["B.bias"])
        return merged

    def _scale(self, module: str, rank: int) -> float:
        patterns: dict[str, Any] = self.config.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if _matches(key, module))
        alpha = float(next(own, self.config.get("lora_alpha", 8)))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _merge_layer(self, module: str, weight: LazyTensor, parts: dict[str, Tensor], scale: float) -> LazyTensor:
        is_embedding = module == "shared" or module.endswith(("embed_tokens", "embed_positions", "attention_bias"))
        left, right = (parts["A"].T, parts["B"].T) if is_embedding else (parts["B"], parts["A"])
        if list(weight.shape) != [len(left), right.size(1)]:
            raise UserError(
                f"the adapter in {self.folder} is for another model: {module} has the shape {list(weight.shape)} in "
                f"its base, not {[len(left), right.size(1)]}"
            )

        def read(start: int, end: int) -> Tensor:
            return weight[start:end].float().addmm_(left[start:end], right, alpha=scale)

        merged = LazyTensor(weight.shape, torch.float32, read)
        if (magnitudes := parts.get("magnitude_vector")) is None:
            return merged
        if is_embedding:
            factors = magnitudes / merged.map(Tensor.square_).column_sums().sqrt()
            return merged.map(lambda rows: rows * factors)

        def read_rescaled(start: int, end: int) -> Tensor:
            return torch.nn.functional.normalize(read(start, end)) * magnitudes.view(-1, 1)[start:end]

        return LazyTensor(weight.shape, torch.float32, read_rescaled)


def _matches(pattern: str, module: str) -> bool:
    """PEFT sees a BART's modules with the prefix that we remove."""
    return any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (module, f"model.{module}"))
