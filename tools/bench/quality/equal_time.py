"""Training eole on Multi30k for a number of minutes, and scoring it."""

import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import yaml
from sentencepiece import SentencePieceProcessor

from tools.bench.measure import MULTI30K, run
from tools.bench.peers.eole_setup import PRECISIONS, precisions, training_command
from tools.bench.peers.training import read_lines, write_corpus, write_cut
from tools.bench.quality.multi30k import BEAM, bleu

# The best on val of a few trials of 500,000 target tokens each, with these sizes, which are transformer_small's.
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
TOLERANCE, MOST_EXCESS = 0.03, 0.1  # of the budget; a miss had better favour the peer
MOST_RUNS = 3


class Step(NamedTuple):
    tokens: int
    seconds: float


def read_steps(log: str) -> list[Step]:
    """From a log with a report for each step. Its own clock has only whole seconds."""
    reports = re.findall(r"bsz:\s*\d+/\s*(\d+)/\s*\d+;\s*\d+/\s*(\d+) tok/s", log)
    if len(reports) < 2:
        sys.exit(f"eole reported no speed:\n{log}")
    first, *rest = (Step(int(tokens), int(tokens) / int(rate)) for tokens, rate in reports)
    return [Step(first.tokens, pace(rest)), *rest]  # the first also loads the corpus, which is start-up


def pace(steps: list[Step]) -> float:
    return sum(step.seconds for step in steps) / len(steps)


class Eole:
    def __init__(self, command: Path, pieces: SentencePieceProcessor, work: Path, seed: int) -> None:
        self._command, self._pieces, self._work, self._seed = command.absolute(), pieces, work, seed
        write_corpus(pieces, MULTI30K / "train.en", MULTI30K / "train.de", work)

    def train_for(self, minutes: float, trial_steps: int) -> tuple[str, list[Step]]:
        """eole has no budget in time, so short trials choose its precision and its number of steps."""
        # Early steps are slower, while oneDNN makes a kernel for each new shape.
        paces = {one: pace(self._train(one, trial_steps)[trial_steps // 2 :]) for one in precisions()}
        print("eole's seconds a step: " + "; ".join(f"{one} {paces[one]:.3f}" for one in paces), flush=True)
        precision, seconds = min(paces, key=paces.__getitem__), 60 * minutes
        step_seconds = paces[precision]
        for _ in range(MOST_RUNS):
            steps = self._train(precision, round(seconds * (1 + TOLERANCE) / step_seconds))
            step_seconds = pace(steps)
            share = step_seconds * len(steps) / seconds
            if 1 - TOLERANCE <= share <= 1 + MOST_EXCESS:
                return precision, steps
            print(f"eole took {share:.0%} of the budget, so that run does not count", flush=True)
        print("The machine's pace is too unsteady, and the minutes below are not equal.", flush=True)
        return precision, steps

    def score(self, split: str) -> float:
        write_cut(self._pieces, MULTI30K / f"{split}.en", self._work / "input")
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
        run([self._command, "predict", "-config", "predict.yaml"], cwd=self._work)
        return bleu([self._pieces.decode(line.split(" ")) for line in read_lines(self._work / "output")], split)

    def _train(self, precision: str, steps: int) -> list[Step]:
        shutil.rmtree(self._work / "model", ignore_errors=True)
        schedule = {"train_steps": steps, "warmup_steps": int(WARM_UP * steps)}
        training = {"model_path": "model", **TUNED, **schedule, **PRECISIONS[precision]}
        command = training_command(self._command, self._work, SIZES, training, report_every=1, seed=self._seed)
        return read_steps(run(command, cwd=self._work).output)
