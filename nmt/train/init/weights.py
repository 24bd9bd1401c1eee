"""Loading the weights of `init` into a model that may have other tensors."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.errors import UserError
from nmt.formats.model_folder import ModelSpec, explain_load_errors, load_spec, read_tensors
from nmt.log import log
from nmt.models.contract import Model
from nmt.models.custom.config import TARGET_KEY
from nmt.models.layers.embeddings import FactoredEmbedding
from nmt.models.layers.head import CopyHead
from nmt.models.weights import distinct_weights, load_weights
from nmt.train.init.vocabulary_growth import grow_tables

_MIN_MATCHING_FRACTION = 0.5
_MAX_LISTED = 12
_EMBEDDING, _MAY_BE_TIED = "target_embedding.weight", ("source_embedding.weight", "head.weight")


class _Match(NamedTuple):
    loaded: dict[str, Tensor]  # by the model's names
    new: list[str]
    unused: list[str]  # by the stored names


def check_init_weights(folder: Path, parent: ModelSpec, model: Model) -> None:
    """Refuse unless the tensors that match are at least half of the model or of `init`, by count and by size."""
    with explain_load_errors(folder):
        stored = read_tensors(folder, parent)
    weights, (loaded, new, unused) = distinct_weights(model), _match(model, stored)

    def fraction(tensors: dict[str, Tensor], missing: list[str]) -> float:
        size = sum(tensors[name].numel() for name in missing) / max(sum(map(Tensor.numel, tensors.values())), 1)
        return 1 - max(size, len(missing) / max(len(tensors), 1))

    if not loaded or max(fraction(weights, new), fraction(stored, unused)) < _MIN_MATCHING_FRACTION:
        name, shape = new[0], list(weights[new[0]].shape)
        example = f"is {shape} here and {list(stored[name].shape)} there" if name in stored else "is not among them"
        raise UserError(
            f"little of init fits this model: {len(loaded)} of its {len(stored)} tensors match by name and shape "
            f"({name} {example}); leave out init, or let the model take its sizes from it: set no others, and in a "
            "subclass of nmt.Transformer, pass on **options"
        )


def load_init_weights(folder: Path, model: Model, spec: ModelSpec) -> None:
    """Load what matches by name and shape, and list the rest. The model of `spec` may have more tokens than init."""
    parent, weights = load_spec(folder, allow_code=True), distinct_weights(model)  # loading a spec runs no code
    if parent.config.options().get(TARGET_KEY) == spec.config.options().get(TARGET_KEY):
        parent.warn_if_code_changed(model)
    with explain_load_errors(folder):
        stored = read_tensors(folder, parent)
        loaded, new, unused = _match(model, stored, (parent.tokenizers, spec.tokenizers))
        load_weights(model, weights | loaded)
    if isinstance(model.head, CopyHead) and "head.gate.weight" in new:
        model.head.start_as_softmax()
    if (
        isinstance(table := getattr(model, "source_embedding", None), FactoredEmbedding)
        and not parent.tokenizers.factors
    ):
        table.match_token_scale()
    if new:
        log.info(f"New tensors, which init does not have: {_summarize(new, weights)}.")
    if unused:
        log.warning(f"Unused tensors of init, which the model does not have: {_summarize(unused, stored)}.")


def _match(model: Model, stored: dict[str, Tensor], tokenizers: tuple[Tokenizers, Tokenizers] | None = None) -> _Match:
    """`tokenizers` are those of the stored tensors and of the model, if they may differ."""
    weights, names = distinct_weights(model), defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    origins = {tied[0]: origin for tied in names.values() if (origin := _find(tied, stored))}
    origins |= _find_wrapped({name: weights[name] for name in weights.keys() - origins}, stored, {*origins.values()})
    found = {name: stored[origin] for name, origin in origins.items()}
    found = grow_tables(found, weights, *tokenizers) if tokenizers else found
    loaded = {name: tensor for name, tensor in found.items() if tensor.shape == weights[name].shape}
    used = {origins[name] for name in loaded}
    return _Match(loaded, [name for name in weights if name not in loaded], [one for one in stored if one not in used])


def _find(names: list[str], stored: Collection[str]) -> str | None:
    """The stored name of a tensor that has these names in the model."""
    # torch's parametrizations, such as LoRA, rename the tensor. And a table that was tied is stored only once.
    plain = [re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name) for name in names]
    candidates = (*names, *plain, *(_EMBEDDING for name in plain if name in _MAY_BE_TIED))
    return next((name for name in candidates if name in stored), None)


def _find_wrapped(weights: dict[str, Tensor], stored: dict[str, Tensor], used: set[str]) -> dict[str, str]:
    """A wrapper, such as an adapter, adds one part to its module's names. A match must be the only one."""
    claims = defaultdict(set)
    for name, weight in weights.items():
        parts = name.split(".")
        for origin in (".".join(parts[:index] + parts[index + 1 :]) for index in range(len(parts) - 1)):
            if origin in stored and origin not in used and stored[origin].shape == weight.shape:
                claims[origin].add(name)
    return {names.pop(): origin for origin, names in sorted(claims.items()) if len(names) == 1}


def _summarize(names: list[str], all_names: Collection[str]) -> str:
    """List tensors, with `module.*` for a module that has several, and no others."""

    def modules(name: str) -> list[str]:
        return [name[: dot.end()] for dot in re.finditer(r"\.", name)]

    partial = {module for name in {*all_names} - {*names} for module in modules(name)}
    groups = defaultdict(list)
    for name in names:
        groups[next((module for module in modules(name) if module not in partial), name)].append(name)
    parts = [members[0] if len(members) == 1 else f"{module}*" for module, members in groups.items()]
    if len(parts) > _MAX_LISTED:  # the same change to many layers
        parts = list(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", part) for part in parts))
    return ", ".join(parts)
