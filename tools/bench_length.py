"""Time for each token as outputs grow: searches of a model with random weights, held to an exact length."""

import argparse
from functools import partial

import torch
from measure import clock, hardware, take_turns
from torch import Tensor

import nmt
from nmt.decode.hooks import LimitLength, Progress
from nmt.decode.search import Search
from nmt.models.config import load_preset
from nmt.ops.allocator import retain_freed_memory
from nmt.parallel.devices import choose_devices, choose_dtype, computing_on

VOCABULARY = nmt.Vocabulary(8000, pad=0, bos=2, eos=3)
SOURCE_LENGTH, LENGTHS = 20, (20, 200)


def shun_eos(log_probs: Tensor, progress: Progress) -> None:
    log_probs[:, :, VOCABULARY.eos] -= 1000


@torch.inference_mode()
def tokens_per_second(model: nmt.Model, source: Tensor, beam: int, length: int, turn: int) -> float:
    """The encoder is left out, since it would flatter the longer outputs."""
    memory = model.encode(source, torch.ones_like(source, dtype=torch.bool))
    hooks = (shun_eos, LimitLength([length - 1] * len(source), VOCABULARY.eos, source.device))
    started, tokens = clock(source.device), 0
    for _ in range(max(LENGTHS) // length):
        tokens += sum(len(best.tokens) + 1 for best, *_ in Search(model, VOCABULARY, beam, 1.0)(memory, hooks))
    return tokens / (clock(source.device) - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="universal_small")
    parser.add_argument("--act", action="store_true", help="turn on a Universal Transformer's ACT")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    retain_freed_memory()
    device, config = choose_devices(arguments.devices)[0], load_preset(arguments.model)
    config = config.changed(act=True) if arguments.act else config
    model = config.build(VOCABULARY, VOCABULARY, True).to(device, choose_dtype("auto", [device])).eval()
    print(f"{hardware(device)}; {arguments.model}; target tokens/s", flush=True)
    for sentences, beam in ((1, 1), (1, 4), (32, 1), (32, 4)):
        print(f"{sentences} sentence(s), beam {beam}")
        source = torch.randint(4, VOCABULARY.size, (sentences, SOURCE_LENGTH), device=device)
        systems = {f"{length} tokens": partial(tokens_per_second, model, source, beam, length) for length in LENGTHS}
        with computing_on(device, "auto"):
            short, long = take_turns(systems, arguments.turns).values()
        print(f"  a token of the long outputs takes {short / long:.2f}x the time")


if __name__ == "__main__":
    main()
