"""Time for each token as outputs grow: searches of a model with random weights, held to an exact length."""

import argparse
import time
from contextlib import closing
from functools import partial

import numpy as np
import torch

import nmt
from nmt.decode.config import SearchConfig
from nmt.decode.engine.cuda_graphs import Graphs
from nmt.decode.engine.scheduler import Scheduler
from nmt.decode.loading import prepare_replica, start_engines
from nmt.decode.replica import Replica
from nmt.decode.request import RequestOptions, Segment
from nmt.models.build import build_model
from nmt.models.config import load_preset
from nmt.ops.cpu.allocator import retain_freed_memory
from nmt.parallel.devices import choose_devices, choose_dtype
from tools.bench.measure import hardware, take_turns

VOCABULARY = nmt.Vocabulary(8000, pad=0, bos=2, eos=3)
SOURCE_LENGTH, LENGTHS = 20, (20, 200)


def readied(
    model: nmt.Model, device: torch.device, precision: str, may_capture: bool = True
) -> tuple[Replica, Graphs | None]:
    """For a model that has no tokenizer."""
    make_replica = partial(Replica, model, [VOCABULARY], VOCABULARY, precision)
    return prepare_replica([(model, choose_dtype(precision, [device]))], device, make_replica, may_capture)


def engine_for(model: nmt.Model, device: torch.device, precision: str, may_capture: bool = True) -> Scheduler:
    return start_engines(*readied(model, device, precision, may_capture), alone=True)


def random_segments(sentences: int, beam: int, length: int) -> list[Segment]:
    """Each output has `length` tokens, with EOS."""
    options = RequestOptions(SearchConfig(beam=beam, max_output_length=length - 1), min_length=length)
    sources = np.random.default_rng(0).integers(4, VOCABULARY.size, (sentences, SOURCE_LENGTH - 1))
    return list(map(options.segment, sources.tolist()))


def seconds_for(engine: Scheduler, segments: list[Segment]) -> float:
    started = time.perf_counter()
    engine.submit(segments)[0].result()
    return time.perf_counter() - started


def tokens_per_second(engine: Scheduler, sentences: int, beam: int, length: int, turn: int) -> float:
    """The encoder and the first steps are left out, since they would flatter the longer outputs."""
    repeats = max(LENGTHS) // length
    whole, start = (
        sum(seconds_for(engine, random_segments(sentences, beam, tokens)) for _ in range(repeats))
        for tokens in (length, 2)
    )
    return repeats * sentences * (length - 2) / (whole - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="universal_small")
    parser.add_argument("--act", action="store_true", help="turn on a Universal Transformer's ACT")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    retain_freed_memory()
    device, config = choose_devices(arguments.devices)[0], load_preset(arguments.model)
    config = config.replace(act=True) if arguments.act else config
    print(f"{hardware(device)}; {arguments.model}; target tokens/s", flush=True)
    with closing(engine_for(build_model(config, VOCABULARY, VOCABULARY, True), device, "auto")) as engine:
        for sentences, beam in ((1, 1), (1, 4), (32, 1), (32, 4)):
            print(f"{sentences} sentence(s), beam {beam}")
            systems = {f"{n} tokens": partial(tokens_per_second, engine, sentences, beam, n) for n in LENGTHS}
            short, long = take_turns(systems, arguments.turns).values()
            print(f"  a token of the long outputs takes {short / long:.2f}x the time")


if __name__ == "__main__":
    main()
