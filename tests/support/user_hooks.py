"""Callbacks, metrics and optimizers as a user would write them. Ranks import them from here."""

from collections import deque

import torch
from helpers import small_run
from safetensors.torch import load_file

import nmt


def quick_run(corpus, trained, out, **loop):
    config = small_run(corpus, out, **{"max_steps": 6, "valid_samples": 0} | loop)
    config.data.tokenizer, config.data.batch_tokens = str(trained / "tokenizer.model"), 128
    return config


def last_weights(out):
    latest = max((out / "checkpoints").iterdir(), key=lambda path: int(path.stem.removeprefix("step-")))
    return {name: one for name, one in load_file(latest).items() if name.startswith("updater/weights/")}


class Recorder(nmt.Callback):
    def __init__(self):
        self.calls, self.losses = [], {}

    def on_train_begin(self, state):
        self.calls.append(("begin", state.step))

    def on_step_end(self, state):
        self.losses[state.step] = state.loss
        self.calls.append(("step", state.step))
        state.log(double=2 * state.loss)

    def on_validation_end(self, state):
        self.calls.append(("validation", state.step))
        self.scores = state.scores

    def on_train_end(self, state):
        self.calls.append(("end", state.step))

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, saved):
        self.losses = saved["losses"]


class StopAt:
    def __init__(self, step, rank=0):
        self.step, self.rank = step, rank

    def on_step_end(self, state):
        if (state.step, state.rank) == (self.step, self.rank):
            state.stop()


class FailAt(StopAt):
    def on_step_end(self, state):
        if (state.step, state.rank) == (self.step, self.rank):
            raise RuntimeError("my own mistake")


class Noise:
    def on_step_end(self, state):
        for weight in state.model.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.01)


class FrozenDecoder(nmt.Transformer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.decoder.requires_grad_(False)


class Swap(nmt.Callback):
    """After step 2, it trains the decoder in place of the encoder, at half the rate."""

    def __init__(self):
        self.sums = []

    def on_step_end(self, state):
        model = state.model
        self.sums.append(
            [sum(one.sum().item() for one in part.parameters()) for part in (model.encoder, model.decoder)]
        )
        if state.step == 2:
            model.encoder.requires_grad_(False)
            model.decoder.requires_grad_(True)
            for group in state.optimizer.param_groups:
                group["lr"] *= 0.5


def source_words(hypotheses, references, sources):
    assert len(hypotheses) == len(references) == len(sources)
    return sum(len(line.split()) for line in sources)


class Odd(torch.optim.Optimizer):
    """Its step depends on state of every kind that torch's own loading would change or lose, and on all gradients."""

    def __init__(self, params, lr=0.01, noise=0.0):
        super().__init__(params, {"lr": lr, "noise": noise, "count": 0, "squash": torch.tanh})
        self.norms, self.first = [], {}

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            self.norms.append(sum(weight.grad.norm().item() for weight in weights))
            group["count"] += 1
            self.state["total"] = self.state.get("total", 0) + self.norms[-1]
            for weight in weights:
                state = self.state[weight] or {"recent": deque(maxlen=2), "all": [], "sign": "up", "sum": 0}
                state["recent"].append(weight.grad.clone())
                state["all"].append(weight.grad.mean())
                state["sum"] = state["sum"] + weight.grad.double() / 3
                state["sign"] = {"up": "down", "down": "up"}[state["sign"]]
                self.state[weight] = state
                change = sum(state["recent"]) + sum(state["all"]) + self.first.setdefault(weight, weight.grad.clone())
                change += (state["sum"] * 1e9 % 1).float() / 1e3
                change += group["noise"] and group["noise"] * torch.randn_like(weight)
                scale = (1 + (state["sign"] == "up")) / group["count"] * self.norms[0] / self.state["total"]
                weight.sub_(group["squash"](change), alpha=group["lr"] * scale)
