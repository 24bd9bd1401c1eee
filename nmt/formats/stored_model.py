"""The models that a user names for decoding: folders, hub models and checkpoints, or an average of several."""

import glob
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nmt.errors import UserError
from nmt.formats.model_folder import ModelSpec, explain_load_errors, load_spec, open_weights, read_tensors, weights_file
from nmt.formats.resolve import find_model
from nmt.io.files import is_glob
from nmt.io.lazy_tensors import LazyTensor
from nmt.log import log

_MIN_COSINE = 0.5  # between the matrices of two runs. It is near 0 for different seeds, and near 1 with a common init.


class StoredModel:
    """One model's spec, and where its weights are. With several `paths`, they are the mean of those."""

    def __init__(self, paths: Sequence[Path], allow_code: bool) -> None:
        self.paths = [path.absolute() for path in paths]
        self.name, self._stamps = paths[0], self._read_stamps()
        self._specs = [load_spec(path, allow_code) for path in paths]
        self.spec = self._specs[-1]
        for path, spec in zip(paths[:-1], self._specs, strict=False):
            if _signature(spec) != _signature(self.spec):
                raise UserError(
                    f"average needs one architecture and vocabulary, and {path} has another than {paths[-1]}; leave "
                    "it out for an ensemble"
                )

    def open(self) -> dict[str, LazyTensor]:
        if self._read_stamps() != self._stamps:
            raise UserError(f"the weights of {self.name} have changed or gone since they were loaded; load them again")
        with explain_load_errors(self.name):
            if not self.paths[1:]:
                return open_weights(self.paths[0], self.spec)
            return {name: LazyTensor.of(tensor) for name, tensor in self._average().items()}

    def _average(self) -> dict[str, Tensor]:
        """Counters, such as batch norm's, come from the last."""
        last = read_tensors(self.paths[-1], self.spec)
        sums = {
            name: tensor.to(torch.float32, copy=True) for name, tensor in last.items() if tensor.is_floating_point()
        }
        for path, spec in zip(self.paths[:-1], self._specs, strict=False):
            tensors = read_tensors(path, spec)
            if mismatched := tensors.keys() ^ last.keys():
                raise UserError(f"cannot average {path} and {self.paths[-1]}: only one has {min(mismatched)}")
            if _run_of(path) != _run_of(self.paths[-1]) and _median_cosine(tensors, last) < _MIN_COSINE:
                raise UserError(
                    f"{path} and {self.paths[-1]} were trained apart, so their average would be noise; leave out "
                    "average for an ensemble"
                )
            for name, total in sums.items():
                total += tensors[name]
        return last | {name: total.div_(len(self.paths)) for name, total in sums.items()}

    def _read_stamps(self) -> list[tuple[int, int] | None]:
        files = map(weights_file, self.paths)
        return [(file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None for file in files]


def find_models(names: Sequence[str | Path], average: bool, allow_code: bool) -> list[StoredModel]:
    """Return each member of an ensemble, or with `average`, one model. A name may be a glob."""
    paths = [find_model(match) for name in names for match in _expand(name)]
    if not average:
        return [StoredModel([path], allow_code) for path in paths]
    if len(paths) == 1 and paths[0].is_dir():
        raise UserError("average needs several models, such as model='OUT/checkpoints/*' for a run's checkpoints")
    log.info(f"Averaging the weights of {', '.join(map(str, paths))}.")
    return [StoredModel(paths, allow_code)]


def _expand(name: str | Path) -> list[str | Path]:
    if not is_glob(str(name)):
        return [name]
    if not (matches := sorted(glob.glob(str(name)), key=lambda match: (len(match), match))):  # noqa: PTH207
        raise UserError(f"no model matches {name}")
    return [Path(match) for match in matches]


def _signature(spec: ModelSpec) -> object:
    return spec.config.architecture, spec.config.shape_options(), spec.tokenizers.digest()


def _run_of(path: Path) -> Path:
    return path.resolve().parents[1] if path.is_file() else path.resolve()


def _median_cosine(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    pairs = (
        (tensor.flatten().float(), second[name].flatten().float()) for name, tensor in first.items() if tensor.dim() > 1
    )
    return float(torch.tensor([torch.cosine_similarity(*pair, dim=0) for pair in pairs] or [1.0]).median())
