"""Callbacks in one process. test_hooks_on_ranks.py has several."""

import math
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace as Hooks

import numpy as np
import pytest
import torch
from helpers import SMALL_MODEL, events, interrupted_fit, poison_losses
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils import prune
from torch.testing import assert_close
from user_hooks import FailAt, FrozenDecoder, Noise, Recorder, StopAt, Swap, last_weights, quick_run

import nmt
from nmt.formats.checkpoints import CheckpointManager
from nmt.train.logging.statistics import RunningStatistics
from nmt.train.run.folder import RunFolder

slow = pytest.mark.slow


@pytest.fixture
def config(short_corpus, trained, tmp_path):
    return lambda name="out", **loop: quick_run(short_corpus, trained, tmp_path / name, **loop)


@slow
def test_hooks_see_each_real_update_and_change_nothing(config, monkeypatch):
    outs, recorder, loop = [], Recorder(), {"max_steps": 4, "valid_every": 3, "log_every": 1}
    monkeypatch.setattr("nmt.train.trainer._SYNC_EVERY_STEP", set())  # as on a GPU
    for name, callbacks in [("plain", None), ("hooked", [recorder])]:
        with monkeypatch.context() as patch:
            poison_losses(patch, lambda call: call in (2, 3))
            outs.append(nmt.fit(config(name, **loop), callbacks))
    assert " ".join(f"{hook}{step}" for hook, step in recorder.calls) == (
        "begin0 step1 step2 step3 validation3 step4 validation4 end4"
    )
    assert recorder.losses == {event["step"]: event["loss"] for event in events(outs[0], "log")}
    assert recorder.scores == {key: events(outs[0], "valid")[-1][key] for key in ("valid_loss", "bleu")}
    assert_close(*map(last_weights, outs), rtol=0, atol=0)


@slow
def test_only_a_step_hook_makes_a_gpu_sync_more(config, monkeypatch):
    syncs, sync, seen = [], RunningStatistics.sync, []
    monkeypatch.setattr("nmt.train.trainer._SYNC_EVERY_STEP", set())
    monkeypatch.setattr(RunningStatistics, "sync", lambda self: syncs.append(1) or sync(self))

    class AtTheEnd(nmt.Callback):
        def on_train_end(self, state):
            seen.append(state.loss)

    counts = []
    for number, callbacks in enumerate([[], [AtTheEnd()], [recorder := Recorder()]]):
        syncs.clear()
        nmt.fit(config(str(number)), callbacks)
        counts.append(len(syncs))
    assert counts == [1, 1, 6] and seen == [recorder.losses[6]]


@slow
def test_state_and_logs_are_those_of_an_unbroken_run_after_a_crash(config, caplog):
    loop = {"save_every": 2, "log_every": 3, "tensorboard": True}
    whole = nmt.fit(config("whole", **loop), [expected := Recorder()])
    shown = [line.split(":")[0] for line in caplog.messages if "double" in line]
    assert shown == [f"Callbacks at step {step}" for step in (1, 3, 6)]
    with pytest.raises(RuntimeError, match="my own mistake") as error:
        nmt.fit(config(**loop), [Recorder(), FailAt(4)])
    assert traceback.extract_tb(error.tb)[-1].name == "on_step_end"
    out = nmt.fit(config(**loop), [StopAt(99), recorder := Recorder()])
    assert "drops their state: FailAt." in caplog.text and "new to the run: StopAt." in caplog.text
    assert recorder.calls[:2] == [("begin", 4), ("step", 5)] and recorder.losses == expected.losses
    assert events(out) == events(whole)
    scalars = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("callback/double")
    assert {one.step: one.value / 2 for one in scalars} == pytest.approx(expected.losses) and len(scalars) == 6
    nmt.fit(config(**loop), [again := Recorder()])  # it has finished
    assert again.losses == expected.losses and not again.calls


@slow
def test_callbacks_may_join_and_leave_a_run(config):
    interrupted_fit(config(), 2)
    out = nmt.fit(config("whole"))
    assert "callbacks" not in CheckpointManager(out / "checkpoints").state()
    nmt.fit(config(), [recorder := Recorder(), StopAt(4)])
    assert list(recorder.losses) == [3, 4]
    assert_close(last_weights(nmt.fit(config())), last_weights(out), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(("hook", "step"), [("on_train_begin", 0), ("on_step_end", 1), ("on_validation_end", 2)])
def test_a_stop_leaves_a_validated_model_and_a_run_that_resumes(config, hook, step):
    def load(state):
        texts.extend(nmt.Translator.load(state.out, devices="cpu").translate(["The"], max_output_length=2, beam=1))

    texts, run = [], config(max_steps=3, valid_every=2)
    out = nmt.fit(run, [Hooks(**{hook: lambda state: state.stop()}, on_train_end=load)])
    assert [event["step"] for event in events(out, "valid")] == [step] and len(texts) == 1
    nmt.fit(run, [recorder := Recorder()])
    assert list(recorder.losses) == list(range(step + 1, 4))


@slow
@pytest.mark.parametrize("optim", ["muon", "yellowfin", torch.optim.Adagrad], ids=str)
def test_freezing_and_a_new_rate_take_effect_and_survive_a_resume(config, optim):
    model = nmt.CustomConfig(FrozenDecoder, **SMALL_MODEL)
    runs = [replace(config(name, log_every=1, average_decay=0.5), model=model, optim=optim) for name in "ab"]
    for run in runs:
        run.optim.schedule, run.optim.warmup_steps = "constant", 0
    whole = nmt.fit(runs[0], [swap := Swap()])
    moved = (np.diff(swap.sums, axis=0) != 0).tolist()
    assert moved == [[True, False]] + [[False, True]] * 4
    rates = [event["lr"] for event in events(whole, "log")]
    assert optim == "yellowfin" or rates[2:] == [rates[0] / 2] * 4
    nmt.fit(runs[1], [Swap(), StopAt(4)])
    assert_close(last_weights(nmt.fit(runs[1], [Swap()])), last_weights(whole), rtol=0, atol=0)
    state = RunFolder(whole).checkpoints.state()
    assert state["average"]["means"].keys() == state["updater"]["weights"].keys()


class Shrink:
    def __init__(self, fail_at=None, stop_at=None):
        self.fail_at, self.stop_at, self.validated = fail_at, stop_at, {}

    def on_validation_end(self, state):
        nmt.Translator.load(state.out, devices="cpu")
        self.validated[state.step] = state.model.target_embedding.weight.detach().clone()
        for weight in state.model.parameters():
            weight.data.mul_(0.9)
        assert state.step != self.fail_at
        if state.step == self.stop_at:
            state.stop()


@slow
def test_the_folder_holds_validated_weights_whatever_a_hook_does_next(config):
    def holds_validated(out):
        best = [event["step"] for event in events(out, "valid") if event["best"]][-1]
        return any(torch.equal(one, shrink.validated[best]) for one in load_file(out / "model.safetensors").values())

    loop = {"valid_every": 2, "average_decay": 0}
    whole = nmt.fit(config("whole", **loop), [shrink := Shrink()])
    assert holds_validated(whole)
    with pytest.raises(AssertionError):
        nmt.fit(config(**loop), [Shrink(fail_at=2)])
    out = nmt.fit(config(**loop), [Shrink(stop_at=4)])
    (out / "model.safetensors").unlink()
    nmt.fit(config(**loop), [Shrink()])
    assert_close(last_weights(out), last_weights(whole), rtol=0, atol=0)
    (out / "model.safetensors").unlink()
    assert holds_validated(nmt.fit(config(**loop))) and events(out) == events(whole)


@slow
@pytest.mark.parametrize(("first", "saved"), [([], 3), ([Noise()], 2)])
def test_a_failed_step_is_saved_unless_weights_changed_and_the_call_is_repeated(config, first, saved):
    loop = {"save_every": 2, "log_every": 1, "max_steps": 4}
    whole = nmt.fit(config("whole", **loop), [*first, expected := Recorder()])
    with pytest.raises(RuntimeError, match="my own mistake"):
        nmt.fit(config(**loop), [*first, FailAt(3), Recorder()])
    out = nmt.fit(config(**loop), [*first, FailAt(None), recorder := Recorder()])
    assert recorder.calls[:2] == [("begin", saved), ("step", 3)] and recorder.losses == expected.losses
    assert events(out) == events(whole)


@slow
def test_a_resumed_run_replays_only_what_later_hooks_have_set(config):
    def hooks(frozen):
        def step(state):
            if state.step == 1:
                state.optimizer.param_groups[0].update(weight_decay=0.5, betas=(0.5, 0.6))

        def end(state):
            seen.append({name.split(".")[0] for name, one in state.model.named_parameters() if not one.requires_grad})
            seen.extend(state.optimizer.param_groups[0][name] for name in ("weight_decay", "betas"))

        def begin(state):
            getattr(state.model, frozen).requires_grad_(False)

        return Hooks(on_train_begin=begin, on_step_end=step, on_train_end=end)

    seen = []
    nmt.fit(config(max_steps=1), [hooks("encoder")])
    nmt.fit(config(max_steps=2), [hooks("decoder")])
    assert seen == [{"encoder"}, 0.5, (0.5, 0.6), {"decoder"}, 0.5, (0.5, 0.6)]


@slow
def test_the_gradient_norm_is_that_before_clipping(config):
    def begin(state):
        for weight in state.model.parameters():
            weight.register_post_accumulate_grad_hook(lambda one: squares.update({one: one.grad.square().sum()}))

    def step(state):
        ratios.append(state.grad_norm / math.sqrt(sum(squares.values())))

    squares, ratios, run = {}, [], config(max_steps=2)
    run.optim.clip_norm = 0.001
    nmt.fit(run, [Hooks(on_train_begin=begin, on_step_end=step)])
    assert ratios == pytest.approx([1, 1], rel=1e-4)


@slow
def test_what_may_be_logged(config):
    def log(state):
        state.log({"a/b": np.float32(0.5)}, count=3, nan=math.nan)
        state.log("tensor", torch.ones(1, requires_grad=True))
        for bad in (partial(state.log, step=1), partial(state.log, x="1"), partial(state.log, x=torch.ones(2))):
            with pytest.raises(nmt.UserError, match=r"state\.log"):
                bad()

    [event] = events(nmt.fit(config(max_steps=1), [Hooks(on_train_end=log)]), "callback")
    assert list(event.items())[3:] == [("a/b", 0.5), ("count", 3), ("nan", None), ("tensor", 1.0)]


def does_nothing(*_):
    pass


@slow
@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Hooks(on_step_end=lambda state: state.model.add_module("more", torch.nn.Linear(1, 1))), "cannot add"),
        (Hooks(on_train_begin=lambda state: state.model.register_buffer("mine", torch.ones(1))), "changed mine"),
        (Hooks(on_step_end=lambda state: prune.identity(state.model.target_embedding, "weight")), "cannot add"),
        (Hooks(on_step_end=lambda state: state.optimizer.add_param_group({"params": []})), "param_groups"),
        (Hooks(on_step_end=lambda state: state.model.requires_grad_(False)), "frozen every parameter"),
        (Hooks(on_step_end=exit, state_dict=lambda: {"a": object()}, load_state_dict=does_nothing), "has a object"),
    ],
)
def test_what_a_hook_cannot_do_is_refused(config, callback, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(config(), [callback])
    assert not RunFolder(Path(config().out)).checkpoints.paths()


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Recorder, r"write Recorder\(\)"),
        (does_nothing, "does_nothing has no hook"),
        (nmt.Callback(), "has no hook"),
        (Hooks(on_setp_end=does_nothing, on_train_end=does_nothing), "did you mean on_step_end"),
        (Hooks(validation_end=does_nothing, on_train_end=does_nothing), "did you mean on_validation_end"),
        (Hooks(on_train_batch_end=does_nothing), "did you mean on_step_end"),
        (Hooks(on_evaluate=does_nothing), "did you mean on_validation_end"),
        (Hooks(on_save=does_nothing), "use on_train_begin, on_step_end"),
        (Hooks(on_step_end=lambda args, state, control: None), r"on_step_end\(self, state\)"),
        (Hooks(on_step_end=does_nothing, state_dict=dict), "both state_dict and load_state_dict"),
    ],
)
def test_a_hook_that_would_never_be_called_is_refused(callback, message):
    with pytest.raises(nmt.UserError, match=message):
        nmt.fit(nmt.TrainConfig(), [callback])
