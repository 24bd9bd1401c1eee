"""Compiles each Triton kernel for the GPU named in argv, with the arguments that its wrapper gives it."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nmt.ops.attention import DistanceBias, Mask
from nmt.ops.cached_attention import ActiveSlots, SlotMask
from nmt.ops.cuda import loss
from nmt.ops.cuda.backend import TritonBackend
from nmt.ops.search import AllowedTokens, Beams
from nmt.ops.varlen import VarlenLayout

# The type, the beams, the heads and their width, the vocabulary, and whether scores depend on distance.
CASES = [
    (torch.bfloat16, 4, 8, 64, 32_000, False),
    (torch.float16, 1, 1, 128, 256_206, True),
    (torch.float32, 21, 3, 6, 9, True),
]
MOST_SHARED_MEMORY = 99 * 1024  # the least that any GPU since Ampere has


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        built = kernel.warmup(*arguments, grid=grid, **options)
        assert built.asm["cubin"] and built.metadata.shared <= MOST_SHARED_MEMORY
        print(kernel.__name__)

    return launch


def main():
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    JITFunction.__getitem__ = compile_only
    for dtype, width, heads, head_width, size, has_table in CASES:
        backend, beams = TritonBackend(dtype), Beams.empty(3, width, 256, torch.device("cpu"))
        ids, table = torch.arange(2), torch.zeros(heads, 9) if has_table else None
        slots = ActiveSlots(ids, ids, torch.ones(2, width, dtype=torch.bool), 256, 256)
        joined, cache = (
            torch.zeros(2, width, 3, heads, head_width).to(dtype),
            torch.zeros(1, 3, width, 2, heads, head_width),
        )
        query, cache, mask = joined[:, :, 0], cache.to(dtype), SlotMask(slots, table, beams.backpointers, beams.lengths)
        backend.self_attention(query, joined[:, :, 1:], cache, mask, 1.0)
        backend.cross_attention(query, cache[:, :, :1].contiguous(), mask, 0.125)
        gain = torch.ones(heads * head_width, dtype=dtype)
        backend.normalize(query.flatten(2), gain, None if has_table else gain, 1e-5)
        allowed, count = AllowedTokens(ids, ids, torch.zeros(size, dtype=torch.bool), 1), min(width + (width > 1), size)
        backend.top_k(torch.zeros(2, size, dtype=dtype), count, allowed, are_logits=True)
        backend.top_k(torch.zeros(2, size), count, allowed if has_table else None)
        backend.update_beams(beams, ids, torch.zeros(2, width, count), ids.new_zeros(2, width, count), 1, 256)
        layout, rows = VarlenLayout(ids[None]), joined[None, :, 0].requires_grad_()
        within = Mask(None, DistanceBias(table, ids) if has_table else None, layout.attend_to(layout))
        backend.attention(rows[:, :, 0], rows[:, :, 1:], within, 0.125, 0.1 * has_table).sum().backward()
        loss.softmax_loss(gain[None], gain.expand(size, -1), ids[:1], 0.1, None, None)


if __name__ == "__main__":
    main()
