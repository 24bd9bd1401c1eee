"""Any torch optimizer, against a plain torch loop."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from composing import composed
from helpers import CPU, events, interrupted_fit, random_ids, random_model, small_run_keys, token_pairs
from torch import optim
from torch.testing import assert_close
from user_hooks import Odd, StopAt, last_weights, quick_run

import nmt
from nmt.formats.checkpoints import CheckpointManager
from nmt.train.optim.config import as_optimizer_config
from nmt.train.optim.custom import resolve_optimizer
from nmt.train.run.user_state import decode_state, encode_state
from nmt.train.updater import Updater


class Counting(optim.SGD):
    """It saves what it adds, as torch asks."""

    def __init__(self, params, **options):
        super().__init__(params, momentum=0.9, **options)
        self.generator = torch.Generator().manual_seed(0)

    def step(self, closure=None):
        self.param_groups[0]["lr"] *= torch.rand((), generator=self.generator).item()
        super().step()

    def state_dict(self):
        return super().state_dict() | {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        super().load_state_dict(state)


def two_rates(params):
    matrices, vectors = ([one for one in params if (one.dim() > 1) == wanted] for wanted in (True, False))
    return optim.Adam([{"params": vectors, "lr": 0.0005}, {"params": matrices}], lr=0.002)


REFUSED = {"LBFGS": "closure", "SparseAdam": "sparse gradients", "Muon": "optim=muon", "Optimizer": "cannot build"}
FACTORIES = {name: cls for name, cls in vars(optim).items() if isinstance(cls, type) and name not in REFUSED}
FACTORIES |= {"odd": Odd, "counting": Counting, "two rates": two_rates, "yellowfin": nmt.YellowFin}
FACTORIES |= {"fused": partial(optim.AdamW, lr=0.01, fused=True, amsgrad=True)}
FACTORIES |= {"lambda": lambda params: optim.SGD(params, lr=0.5, momentum=0.9, weight_decay=0.1)}


@pytest.mark.parametrize("name", FACTORIES)
def test_it_steps_and_resumes_exactly_like_a_plain_loop(name, tmp_path):
    model, config = random_model(dropout=0.0).train(), resolve_optimizer(as_optimizer_config(FACTORIES[name]))
    updater = Updater(copy.deepcopy(model), config, 0.1, torch.float32)
    optimizer = FACTORIES[name](list(model.parameters()))
    rates = [group["lr"] for group in optimizer.param_groups]
    for step, factor in enumerate([0.5, 1, 1, 0.5, 0.25, 1, 0.5], 1):
        batch = token_pairs(random_ids([3, 5]), random_ids([4, 2])).batch(np.arange(2), CPU)
        (model(batch, 0.1).total * (1 / batch.target_tokens)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * factor
        optimizer.step()
        optimizer.zero_grad()
        updater.update([batch], config.lr * factor)
        if step == 3:
            assert updater.update([batch], 1.0, weight=torch.nan).skipped
            (checkpoints := CheckpointManager(tmp_path)).save(step, {"updater": updater.state_dict()}, {}, 1)
            checkpoints.restore(
                {"updater": (updater := Updater(random_model(dropout=0.0), config, 0.1, torch.float32))}
            )
    assert_close(updater.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_state_comes_back_with_its_types(tmp_path):
    whole = torch.arange(6)
    plain = {1: (1, "a"), "a/b": [None, {2.5}], (1, 2): deque([True], 3), "path": Path("a"), "inf": float("inf")}
    plain |= {"maps": [Counter("aab"), OrderedDict(b=1), defaultdict(list, a=[1])], "size": whole.shape}
    state = plain | {"numpy": [np.float32(0.1), np.zeros((0, 2)), np.arange(2)], "views": [whole[:3], whole[1::2]]}
    (checkpoints := CheckpointManager(tmp_path)).save(1, {"mine": encode_state(state, "mine")}, {}, 1)
    assert repr(decode_state(checkpoints.state()["mine"], CPU)) == repr(state)


class Wrapper(optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.inner = optim.Adam(params)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((getattr(optim, name), message) for name, message in REFUSED.items()),
        (partial(optim.RAdam, beta=0.5), "did you mean optim.betas"),
        (partial(optim.RAdam, betas=(2, 2)), "Invalid beta"),
        (Wrapper, "no default learning rate; set optim.lr"),
        (partial(Wrapper, lr=1), "save that in its state_dict"),
        (lambda named_parameters: None, "needs a default learning rate"),
        (lambda params: params, "must give a torch.optim.Optimizer"),
        (optim.SGD([torch.zeros(1)]), "give the class SGD"),
        (nmt.AdamConfig, r"nmt.AdamConfig\(\)"),
        ("torch.optim.Absent", "has no Absent"),
    ],
)
def test_what_cannot_work_is_refused_before_the_data_is_read(tmp_path, given, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(nmt.TrainConfig(out=tmp_path, optim=given))


@pytest.mark.slow
def test_groups_by_name_keep_their_ratio_across_a_resume(short_corpus, trained, tmp_path):
    def by_name(named_parameters, lr=0.001):
        weights = dict(named_parameters)
        new = weights.pop("encoder.0.self_attention.query.weight")
        return optim.AdamW([{"params": weights.values()}, {"params": [new], "lr": 10 * lr}], lr=lr)

    def fit(name, factory=by_name, stop=None):
        def watch(state):
            rates.append([group["lr"] for group in state.optimizer.param_groups])

        config = replace(quick_run(short_corpus, trained, tmp_path / name, max_steps=3), optim=factory)
        return nmt.fit(config, [SimpleNamespace(on_step_end=watch), StopAt(stop)])

    rates = []
    whole, _ = fit("whole"), fit("out", stop=1)
    with pytest.raises(nmt.UserError, match=r"optimizer was AdamW with groups of .* is now SGD"):
        fit("out", lambda named_parameters, lr=0.001: optim.SGD(named_parameters, lr))
    assert_close(last_weights(fit("out")), last_weights(whole), rtol=0, atol=0)
    assert_close(rates, [[0.001 * factor, 0.01 * factor] for factor in (1, 2 / 3, 1 / 3)] * 2)


def test_a_factory_may_not_leave_out_a_parameter():
    config = resolve_optimizer(as_optimizer_config(lambda params: optim.Muon(one for one in params if one.dim() == 2)))
    with pytest.raises(nmt.UserError, match=r"leaves out \S+; give it every parameter"):
        Updater(random_model(), config, 0.1, torch.float32)


@pytest.mark.slow
def test_a_run_follows_the_schedule_and_resumes_only_with_the_same_optimizer(short_corpus, trained, tmp_path):
    def config(name, optimizer=optim.RMSprop):
        return replace(quick_run(short_corpus, trained, tmp_path / name, max_steps=5, log_every=1), optim=optimizer)

    whole = nmt.fit(config("whole"))
    assert [event["lr"] for event in events(whole, "log")] == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
    interrupted_fit(config("out"), 2)
    for other, message in [
        ("adam", "optim was custom, and is now adam"),
        (optim.NAdam, r"run: optim._target_ was \S+RMSprop, and is now \S+NAdam; undo"),
        (lambda params: optim.RMSprop(params, momentum=0.9), "optim.momentum was 0, and is now 0.9"),
    ]:
        with pytest.raises(nmt.UserError, match=message):
            nmt.fit(config("out", other))
    assert_close(last_weights(nmt.fit(config("out", "torch.optim.RMSprop"))), last_weights(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_line_and_python_give_the_same_run(run, short_corpus, tmp_path):
    keys = [key for key in small_run_keys(short_corpus, "typed") if key != "optim=adam"] + ["train.max_steps=3"]
    keys += ["optim._target_=torch.optim.RAdam", "optim.betas=[0.5,0.9]", "optim.eps=1e-6", "optim.weight_decay=0.1"]
    run("train", *keys)
    optimizer = partial(optim.RAdam, betas=(0.5, 0.9), eps=1e-6, weight_decay=0.1)
    nmt.fit(replace(composed("train", *keys), out="python", optim=optimizer))
    run("train", "--config-dir", "python", "--config-name", "run", "out=again")
    for name in ("python", "again"):
        assert_close(last_weights(tmp_path / name), last_weights(tmp_path / "typed"), rtol=0, atol=0)
    assert "leave out optim=" in run("train", *keys, "optim=sgd", fails=True)
    assert "optim._target_=module.Class" in run("train", "optim=torch.optim.RAdam", fails=True)


@pytest.mark.slow
def test_a_recipe_gives_its_schedule_but_not_its_rate(caplog):
    config = composed("train", "recipe=wmt_transformer", "optim._target_=a.B", "optim.arguments.warmup_steps=5").optim
    assert config == nmt.CustomOptimizerConfig(
        "a.B", schedule="inverse_sqrt", warmup_steps=4000, arguments={"warmup_steps": 5}
    )
    assert "do not apply to optim._target_: optim.lr=0.0007" in caplog.text
