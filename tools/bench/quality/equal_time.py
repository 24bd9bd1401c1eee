"""Compare BLEU on Multi30k after nmt and eole have trained for the same time on a CPU.

nmt keeps its defaults. eole gets the same architecture and pieces, and its fastest precision. Its batch size, learning
rate, warm-up and initialization were the best on val in six shorter trials, though at the edge of those tried.
eole cannot stop at a time limit, so short trials measure its speed, which sets its number of steps. It runs again if it
takes under 97% or over 110% of the budget. Scores are cased sacreBLEU at beam 4.

The `train` subcommand installs eole as runs/peers/bin/eole. The manual's figures are from `--trial-steps 100`.
"""

import re
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import yaml
from sentencepiece import SentencePieceProcessor

from nmt.errors import UserError
from tools.bench.measure import MULTI30K, flag, print_table, processor, read_stripped, run_command
from tools.bench.peers.eole_setup import PRECISIONS, precisions, training_command
from tools.bench.peers.training import write_encoded, write_peer_corpus
from tools.bench.quality.multi30k import BEAM, TEST, VAL, bleu, score, train

# These are transformer_small's sizes. Each tuning trial saw 500,000 target tokens.
SIZES = {"encoder_layers": 3, "width": 256, "feed_forward": 1024, "heads": 4}
TUNED = {
    "batch_size": 512,
    "learning_rate": 0.0015,
    "decay_method": "cosine",
    "param_init_method": "normal",  # Xavier's embeddings are so small that the positions drown them
    "param_init": 0.05,
    "dropout": [0.0],
    "attention_dropout": [0.0],
}
WARM_UP = 0.2  # of the steps
TOLERANCE, MAX_EXCESS = 0.03, 0.1  # of the budget; a miss should favor the peer
MAX_RUNS = 3
FLAGS = [
    flag("--eole", help="the eole command, in its own environment", type=Path, required=True),
    flag("--minutes", 5.0),
    flag("--trial-steps", 150, "in the trials that measure eole's speed"),
    flag("--seed", 1),
]


class Step(NamedTuple):
    tokens: int
    seconds: float


def read_steps(log: str) -> list[Step]:
    """Reads a log with a report for each step. The log's own clock has only whole seconds."""
    reports = re.findall(r"bsz:\s*\d+/\s*(\d+)/\s*\d+;\s*\d+/\s*(\d+) tok/s", log)
    if len(reports) < 2:
        sys.exit(f"eole reported no speed:\n{log}")
    first, *rest = (Step(int(tokens), int(tokens) / int(rate)) for tokens, rate in reports)
    return [Step(first.tokens, mean_seconds(rest)), *rest]  # the first also loads the corpus, which is start-up


def mean_seconds(steps: list[Step]) -> float:
    return sum(step.seconds for step in steps) / len(steps)


class Eole:
    def __init__(self, command: Path, tokenizer: SentencePieceProcessor, work: Path, seed: int) -> None:
        self._command, self._tokenizer, self._work, self._seed = command.absolute(), tokenizer, work, seed
        write_peer_corpus(tokenizer, MULTI30K / "train.en", MULTI30K / "train.de", work)

    def train_for(self, minutes: float, trial_steps: int) -> tuple[str, list[Step]]:
        # Early steps are slower, while oneDNN makes a kernel for each new shape.
        trials = {one: mean_seconds(self._train(one, trial_steps)[trial_steps // 2 :]) for one in precisions()}
        print("eole's seconds per step: " + "; ".join(f"{one} {trials[one]:.3f}" for one in trials), flush=True)
        precision, seconds = min(trials, key=trials.__getitem__), 60 * minutes
        step_seconds = trials[precision]
        for _ in range(MAX_RUNS):
            steps = self._train(precision, round(seconds * (1 + TOLERANCE) / step_seconds))
            step_seconds = mean_seconds(steps)
            fraction = step_seconds * len(steps) / seconds
            if 1 - TOLERANCE <= fraction <= 1 + MAX_EXCESS:
                return precision, steps
            print(f"eole took {fraction:.0%} of the budget, so that run does not count", flush=True)
        print("The machine's speed varies too much, so the minutes below are not equal.", flush=True)
        return precision, steps

    def score(self, split: str) -> float:
        write_encoded(self._tokenizer, MULTI30K / f"{split}.en", self._work / "input")
        config = {
            "model_path": "model",
            "src": "input",
            "output": "output",
            "beam_size": BEAM,
            "length_penalty": "avg",  # with alpha, the log-probability over the length, as in nmt
            "alpha": 1.0,
            "compute_dtype": "fp32",
            "self_attn_backend": "pytorch",
        }
        (self._work / "predict.yaml").write_text(yaml.safe_dump(config))
        run_command([self._command, "predict", "-config", "predict.yaml"], cwd=self._work)
        return bleu([self._tokenizer.decode(line.split(" ")) for line in read_stripped(self._work / "output")], split)

    def _train(self, precision: str, steps: int) -> list[Step]:
        shutil.rmtree(self._work / "model", ignore_errors=True)
        schedule = {"train_steps": steps, "warmup_steps": int(WARM_UP * steps)}
        training = {"model_path": "model", **TUNED, **schedule, **PRECISIONS[precision]}
        command = training_command(self._command, self._work, SIZES, training, report_every=1, seed=self._seed)
        return read_steps(run_command(command, cwd=self._work).output)


def run(args: Namespace, work: Path) -> None:
    if not shutil.which(args.eole.absolute()):
        raise UserError(f"{args.eole} is not a command")
    print(f"{processor()}; {args.minutes:g} minutes each", flush=True)
    out = work / "nmt"
    ours = train([f"train.max_minutes={args.minutes}", "devices=cpu", f"seed={args.seed}"], out)
    tokenizer = SentencePieceProcessor(model_file=str(out / "tokenizer.model"))
    epoch = sum(len(line) + 1 for line in tokenizer.encode(read_stripped(MULTI30K / "train.de")))  # including EOS
    eole = Eole(args.eole, tokenizer, work, args.seed)
    precision, steps = eole.train_for(args.minutes, args.trial_steps)
    tokens, seconds = map(sum, zip(*steps, strict=True))
    rows = [
        ["nmt", f"{ours.minutes:.2f}", f"{ours.steps:,}", f"{round(ours.epochs * epoch, -3):,.0f}"]
        + [f"{score(out, split):.1f}" for split in (VAL, TEST)],
        [f"eole, {precision}", f"{seconds / 60:.2f}", f"{len(steps):,}", f"{round(tokens, -3):,.0f}"]
        + [f"{eole.score(split):.1f}" for split in (VAL, TEST)],
    ]
    print_table(["system", "minutes", "steps", "target tokens", f"{VAL}, beam 4", f"{TEST}, beam 4"], rows)
