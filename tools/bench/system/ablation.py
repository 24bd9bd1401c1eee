"""What each trick is worth: switch off one at a time, and leave all else as it is.

Training is timed on fresh copies of the given LSTM's architecture, and search on the model itself.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nmt
from nmt.data.batch import Batch, TokenPairs
from nmt.data.sampler import BatchSampler
from nmt.data.store import Sentences
from nmt.formats.model_folder import load_spec
from nmt.io.lines import read_lines
from nmt.models.build import build_model
from nmt.ops.activation import dropout
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.ops.loss import softmax_loss_reference
from nmt.ops.recurrent import cell
from nmt.parallel.devices import choose_devices, choose_dtype, use_device
from nmt.train.updater import Updater
from tools.bench.measure import MULTI30K, clock, hardware, take_turns

Switch = Callable[[], AbstractContextManager[object]]


def looped_layers(
    rnn: nn.RNNBase, layers: Sequence[Sequence[Tensor]], x: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One cell at a time, from Python."""
    last = []
    for index, (from_input, from_state, input_bias, state_bias) in enumerate(layers):
        parts: Sequence[Tensor] = state[index].unbind()
        outputs = []
        for step in dropout(x, rnn.dropout if index and rnn.training else 0.0):
            products = F.linear(step, from_input, input_bias), F.linear(parts[0], from_state, state_bias)
            parts = cell(*products, parts)
            outputs.append(parts[0])
        x = torch.stack(outputs)
        last.append(torch.stack(list(parts)))
    return x, torch.stack(last)


def loss_step_by_step(
    head: nmt.SoftmaxHead, hidden: Tensor, memory: nmt.Memory, batch: Batch, smoothing: float
) -> Tensor:
    labels = torch.zeros_like(batch.target).masked_scatter(batch.target_mask, batch.labels)
    steps = zip(hidden.unbind(1), labels.unbind(1), batch.target_mask.unbind(1), strict=True)
    losses = [softmax_loss_reference(x, head.weight, y, smoothing, head.bias, is_real) for x, y, is_real in steps]
    return torch.stack(losses).sum()


def plain_linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    return lambda x: x @ weight.mT if bias is None else F.linear(x, weight, bias)


SWITCHES: dict[str, Switch] = {
    "the fused LSTM": lambda: patch("nmt.ops.recurrent._one_way", looped_layers),
    "the time-batched softmax": lambda: patch.object(nmt.SoftmaxHead, "loss", loss_step_by_step),
    "one weight gradient for all steps": lambda: patch("nmt.models.lstm.RepeatedLinear", plain_linear),
}


def time_training(
    updater: Updater, pairs: TokenPairs, batches: Sequence[np.ndarray], switch: Switch, turn: int
) -> float:
    with switch(), use_device(updater.device, "auto"):
        updater.update([pairs.batch(batches[0], updater.device)], 1e-4)  # warm-up
        started = clock(updater.device)
        for rows in batches:
            updater.update([pairs.batch(rows, updater.device)], 1e-4)
    return pairs.target.lengths(np.concatenate(batches)).sum() / (clock(updater.device) - started)


def time_search(translator: nmt.Translator, lines: list[str], batch_size: int | None, turn: int) -> float:
    started = time.perf_counter()
    tokens = sum(len(best.tokens) for (best,) in translator.search(lines, batch_size=batch_size))
    return tokens / (time.perf_counter() - started)


def print_worth(rates: dict[str, float]) -> None:
    with_all = rates.pop("all on")
    for name, rate in rates.items():
        print(f"  {name.removeprefix('without ')} is worth {with_all / rate:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="the folder of a trained LSTM")
    parser.add_argument("--source", type=Path, default=MULTI30K / "train.en")
    parser.add_argument("--target", type=Path, default=MULTI30K / "train.de")
    parser.add_argument("--input", type=Path, default=MULTI30K / "val.en")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--lines", type=int, default=128)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    spec, device = load_spec(arguments.model), choose_devices(arguments.devices)[0]
    if not isinstance(spec.config, nmt.LSTMConfig):
        parser.error("--model must be an LSTM")

    retain_freed_memory()
    sides = zip((spec.tokenizers.source, spec.tokenizers.target), (arguments.source, arguments.target), strict=True)
    pairs = TokenPairs(
        *(Sentences.from_ids(side.encode(list(read_lines(str(path)))), side.vocabulary) for side, path in sides)
    )
    stream = BatchSampler(pairs, 2**20, seed=1, max_rows=arguments.batch_size)
    bucketed = [next(stream) for _ in range(arguments.steps)]
    mixed = np.array_split(np.random.default_rng(1).permutation(np.concatenate(bucketed)), arguments.steps)

    print(f"{hardware(device)}; {arguments.batch_size} sentences a batch; target tokens/s", flush=True)
    for feeds in (True, False):
        print("training with input feeding" if feeds else "training without input feeding")
        config = spec.config.replace(input_feeding=feeds)
        model = build_model(config, pairs.source.vocabulary, pairs.target.vocabulary, spec.tokenizers.joint).to(device)
        train = partial(time_training, Updater(model, nmt.AdamConfig(), 0.1, choose_dtype("auto", [device])), pairs)
        systems = {
            "all on": partial(train, bucketed, nullcontext),
            "without bucketing": partial(train, mixed, nullcontext),
        }
        names = list(SWITCHES) if feeds else list(SWITCHES)[:-1]  # without feeding there is no loop
        systems |= {f"without {name}": partial(train, bucketed, SWITCHES[name]) for name in names}
        print_worth(take_turns(systems, arguments.turns))

    print("search at beam 4")
    lines = list(read_lines(str(arguments.input)))[: arguments.lines]
    search = partial(time_search, nmt.Translator.load(arguments.model, devices=str(device)), lines)
    print_worth(take_turns({"all on": partial(search, None), "without batching": partial(search, 1)}, arguments.turns))


if __name__ == "__main__":
    main()
