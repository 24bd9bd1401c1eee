"""Time what extending a model costs in decoding: a subclass, the memory example, and the hooks in search.

Each subclass is fine-tuned for one step at a learning rate of 0, so it writes what the baseline does. All systems run
in one process, after a warm-up. The time covers tokenizing, the encoder, the search and detokenizing.
"""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import nmt
from tools.bench.measure import (
    MULTI30K,
    REPEATS,
    flag,
    median_rates,
    print_table,
    processor,
    read_stripped,
    search_rate,
)

FLAGS = [
    flag("--model", "google-t5/t5-small"),
    flag("--prefix", "translate English to German: "),
    flag("--input", MULTI30K / "val.en"),
    flag("--lines", 500),
    flag("--beam", 4),
    flag("--precision", "int8"),
    REPEATS,
]
_EXAMPLES = Path(__file__).absolute().parents[3] / "examples"


class GatedEncoder(nmt.Transformer):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.gate = nn.Parameter(torch.zeros(self.config.width))

    def encode(self, source: Tensor, mask: Tensor) -> nmt.Memory:
        memory = super().encode(source, mask)
        return replace(memory, states=memory.states + self.gate * memory.states.tanh())


def run(args: Namespace, work: Path) -> None:
    sys.path.append(str(_EXAMPLES))
    lines = read_stripped(args.input)[: args.lines]

    def load(model: Any, name: str) -> nmt.Translator:
        data = nmt.DataConfig(train=nmt.CorpusConfig(pairs=[("A dog.", "A dog."), ("A cat.", "A cat.")]))
        config = nmt.TrainConfig(out=str(work / name), init=args.model, model=model, data=data, devices="cpu")
        config.optim.lr, config.train.max_steps = 0.0, 1
        return nmt.Translator.load(nmt.fit(config), devices="cpu", precision=args.precision, allow_code=True)

    baseline = load(nmt.TransformerConfig(), "baseline")
    search = {"beam": args.beam, "source_prefix": args.prefix}

    def compare(name: str, translator: nmt.Translator, **options: Any) -> list[str]:
        """Each gets its own turns with the baseline, since an engine that is idle for long frees its KV cache."""
        timers = {"baseline": search_rate(baseline, lines, **search)}
        timers[name] = search_rate(translator, lines, **search, **options)
        for timer in timers.values():
            timer(0)
        before, after = median_rates(timers, args.repeats).values()
        return [name, f"{after:,.0f}", f"{before:,.0f}", f"{after / before:.2f}"]

    rows = [
        compare("a subclass with its own encode", load(GatedEncoder, "encode")),
        compare("examples/t5_memory.py", load("t5_memory.MemoryTransformer", "memory")),
        compare("logits_processors=[]", baseline, logits_processors=[]),
        compare("a processor that does nothing", baseline, logits_processors=[lambda input_ids, scores: scores]),
        compare("300 suppress_words", baseline, suppress_words=[f"Wort{number}" for number in range(300)]),
    ]
    print(f"{processor()}; {args.precision}; beam {args.beam}; {len(lines)} lines")
    print_table(["", "target tokens/s", "baseline", "ratio"], rows)
