"""Measure what each of the LSTM's optimizations gains, by turning off one at a time.

Training is timed on new models with the given LSTM's architecture, and beam search on the model itself.

  without                      means
  length bucketing             the same sentences are put into batches at random, so they need more padding
  the fused LSTM               Python calls one cell at a time, instead of one layer over all time steps
  the time-batched softmax     each time step has its own output projection and loss
  one weight-gradient GEMM     with input feeding, autograd makes a whole weight gradient at every time step
  batching                     beam search takes one sentence at a time
"""

from argparse import Namespace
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
from nmt.errors import UserError
from nmt.formats.model_folder import load_spec
from nmt.io.lines import read_lines
from nmt.models.build import build_model
from nmt.ops.activation import dropout
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.ops.loss import softmax_loss_reference
from nmt.ops.recurrent import cell
from nmt.parallel.devices import choose_devices, choose_dtype, use_device
from nmt.train.updater import Updater
from tools.bench.measure import CORPUS, MULTI30K, REPEATS, clock, flag, hardware, median_rates, print_table, search_rate

Ablation = Callable[[], AbstractContextManager[object]]
FLAGS = [
    flag("--model", help="the model folder of a trained LSTM", type=Path, required=True),
    *CORPUS,
    flag("--input", MULTI30K / "val.en", "to translate"),
    flag("--batch-size", 32, "sentences in a training batch"),
    flag("--steps", 12),
    flag("--lines", 128, "to translate"),
    flag("--device", "auto"),
    REPEATS,
]


def looped_layers(
    rnn: nn.RNNBase, layers: Sequence[Sequence[Tensor]], x: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One cell at a time, from Python."""
    last = []
    for index, (from_input, from_state, input_bias, state_bias) in enumerate(layers):
        parts: Sequence[Tensor] = state[index].unbind()
        outputs = []
        for step in dropout(x, rnn.dropout if index and rnn.training else 0.0):
            projections = F.linear(step, from_input, input_bias), F.linear(parts[0], from_state, state_bias)
            parts = cell(*projections, parts)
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


ABLATIONS: dict[str, Ablation] = {
    "the fused LSTM": lambda: patch("nmt.ops.recurrent._one_way", looped_layers),
    "the time-batched softmax": lambda: patch("nmt.SoftmaxHead.loss", loss_step_by_step),
    "one weight-gradient GEMM": lambda: patch("nmt.models.lstm.RepeatedLinear", plain_linear),
}


def time_training(
    updater: Updater, pairs: TokenPairs, batches: Sequence[np.ndarray], ablation: Ablation, repeat: int
) -> float:
    with ablation(), use_device(updater.device, "auto"):
        updater.update([pairs.batch(batches[0], updater.device)], 1e-4)  # warm-up
        started = clock(updater.device)
        for rows in batches:
            updater.update([pairs.batch(rows, updater.device)], 1e-4)
    return pairs.target.lengths(np.concatenate(batches)).sum() / (clock(updater.device) - started)


def print_gains(rates: dict[str, float]) -> None:
    rows = ([name, f"{rate:,.0f}", f"{rates['all on'] / rate:.2f}"] for name, rate in rates.items())
    print_table(["", "target tokens/s", "gain"], rows)


def run(args: Namespace, work: Path) -> None:
    spec, device = load_spec(args.model), choose_devices(args.device)[0]
    if not isinstance(spec.config, nmt.LSTMConfig):
        raise UserError("--model must be an LSTM")

    retain_freed_memory()
    sides = zip((spec.tokenizers.source, spec.tokenizers.target), (args.source, args.target), strict=True)
    pairs = TokenPairs(
        *(Sentences.from_ids(side.encode(list(read_lines(str(path)))), side.vocabulary) for side, path in sides)
    )
    sampler = BatchSampler(pairs, 2**20, seed=1, max_rows=args.batch_size)
    bucketed = [next(sampler) for _ in range(args.steps)]
    mixed = np.array_split(np.random.default_rng(1).permutation(np.concatenate(bucketed)), args.steps)

    print(f"{hardware(device)}; {args.batch_size} sentences per batch; target tokens/s", flush=True)
    for input_feeding in (True, False):
        print("\ntraining with input feeding" if input_feeding else "\ntraining without input feeding")
        config = spec.config.replace(input_feeding=input_feeding)
        model = build_model(config, pairs.source.vocabulary, pairs.target.vocabulary, spec.tokenizers.joint).to(device)
        train = partial(time_training, Updater(model, nmt.AdamConfig(), 0.1, choose_dtype("auto", [device])), pairs)
        systems = {
            "all on": partial(train, bucketed, nullcontext),
            "without length bucketing": partial(train, mixed, nullcontext),
        }
        names = list(ABLATIONS) if input_feeding else list(ABLATIONS)[:-1]  # only input feeding needs a loop over time
        systems |= {f"without {name}": partial(train, bucketed, ABLATIONS[name]) for name in names}
        print_gains(median_rates(systems, args.repeats))

    print("\nsearch at beam 4")
    lines = list(read_lines(str(args.input)))[: args.lines]
    search = partial(search_rate, nmt.Translator.load(args.model, devices=str(device)), lines)
    print_gains(median_rates({"all on": search(), "without batching": search(batch_size=1)}, args.repeats))
