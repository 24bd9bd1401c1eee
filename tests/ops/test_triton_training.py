"""The Triton kernels that have gradients, and the choice of a GPU's training path. As in test_triton.py, a machine
without a GPU runs the kernels in Triton's interpreter."""

import copy
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import MODELS, build, events, random_ids, small_run, token_pairs
from torch.testing import assert_close

import nmt
from nmt.ops.attention import DistanceBias, Mask, attention_reference
from nmt.ops.backend import Backend
from nmt.ops.cpu import native
from nmt.ops.loss import softmax_loss_reference
from nmt.ops.varlen import VarlenLayout
from nmt.parallel.devices import use_device
from nmt.parallel.ranks import Ranks
from nmt.train.perf import fast_path
from nmt.train.perf.parity import loss_and_gradients
from nmt.train.updater import Updater

pytest.importorskip("triton")
from nmt.ops.cuda import loss, varlen
from nmt.ops.cuda.backend import TritonTrainingBackend

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # numpy's, in the interpreter
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3} | ({torch.bfloat16: 3e-2} if DEVICE.type == "cuda" else {})
PAIRS = token_pairs(random_ids([5, 1, 9, 3]), random_ids([2, 7, 4, 4]))


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(fast_path, "_GPU", DEVICE.type)
    with use_device(DEVICE, "fp32"), native.using(None):
        yield


def layout(lengths):
    return VarlenLayout(torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].to(DEVICE))


def with_gradients(result, inputs):
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return [result, *torch.autograd.grad((result * weights).sum(), inputs)]


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours.float(), theirs.float(), rtol=0, atol=tolerance * float(theirs.detach().abs().max()))


def sentence_by_sentence(query, sources, query_lengths, key_lengths, is_causal, table):
    contexts = []
    for own, keys in zip(query.float().split(query_lengths, 1), sources.float().split(key_lengths, 1), strict=True):
        visible = torch.ones(1, own.size(1), keys.size(1), dtype=torch.bool, device=DEVICE)
        distances = None if table is None else DistanceBias(table, torch.arange(own.size(1), device=DEVICE)[None])
        contexts.append(attention_reference(own, keys, Mask(visible.tril() if is_causal else visible, distances), 0.2))
    return torch.cat(contexts, 1)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("heads", "head_width"), [(1, 64), (3, 6)])
@pytest.mark.parametrize("kind", ["self", "causal", "self by distance", "causal by distance", "cross"])
def test_variable_length_attention(dtype, heads, head_width, kind):
    lengths = [3, 1, 70, 22, 5]
    key_lengths = [40, 2, 1, 67, 9, 4] if kind == "cross" else lengths  # no query sees the last
    lengths = [*lengths, 0] if kind == "cross" else lengths
    query = torch.randn(1, sum(lengths), heads, head_width).to(DEVICE, dtype).requires_grad_()
    joined = torch.randn(1, sum(key_lengths), 3, heads, head_width).to(DEVICE, dtype).requires_grad_()
    table = torch.randn(heads, 11, device=DEVICE, requires_grad=True) if "distance" in kind else None
    inputs, spans = [one for one in (query, joined, table) if one is not None], layout(lengths)
    spans = spans.attend_to(layout(key_lengths), "causal" in kind)
    expected = sentence_by_sentence(query, joined[:, :, 1:], lengths, key_lengths, "causal" in kind, table)
    expected, mask = (
        with_gradients(expected, inputs),
        Mask(None, None if table is None else DistanceBias(table, None), spans),
    )
    for backend in (TritonTrainingBackend(), Backend()):
        found = backend.attention(query, joined[:, :, 1:], mask, 0.2)
        assert_near(with_gradients(found, inputs), expected, TOLERANCES[dtype])


def test_attention_drops_the_same_weights_in_both_passes():
    """With one-hot values, the context is the weights."""
    spans, identity = layout([40, 24]).attend_to(layout([40, 24])), torch.eye(64, device=DEVICE)[None, :, None]
    query, keys = (torch.randn(1, 64, 2, 64, device=DEVICE, requires_grad=True) for _ in range(2))
    values = identity.repeat(1, 1, 2, 1).requires_grad_()
    found, again = (varlen.attention(query, torch.stack([keys, values], 2), spans, None, 0.1, 0.25) for _ in range(2))
    weights = Backend().attention(query, torch.stack([keys, values.detach()], 2), Mask(layouts=spans), 0.1)
    expected = torch.einsum("bqhk,bkhd->bqhd", weights * (found != 0) / 0.75, values)
    assert_near(*(with_gradients(one, (query, keys, values)) for one in (found, expected)), 1e-5)
    assert float((found != 0).sum() / (weights != 0).sum()) == pytest.approx(0.75, abs=0.03)
    assert not (found != 0).equal(again != 0) and not (found[:, :, 0] != 0).equal(found[:, :, 1] != 0)


@pytest.mark.parametrize("dtype", [dtype for dtype in TOLERANCES if dtype != torch.float16], ids=str)
@pytest.mark.parametrize(("size", "has_bias", "smoothing"), [(2, False, 0.0), (64, True, 0.1), (20_001, True, 0.3)])
def test_the_fused_loss(dtype, size, has_bias, smoothing, monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_BYTES", 16 * size * dtype.itemsize)
    hidden, weight, bias = (
        torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((19, 4), (size, 4), size)
    )
    labels, loss_weights = torch.randint(size, (19,), device=DEVICE), torch.arange(19.0, device=DEVICE) % 3
    inputs, given = (
        (hidden, weight, bias)[: 2 + has_bias],
        (hidden, weight, labels, smoothing, bias if has_bias else None),
    )
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        found = TritonTrainingBackend().softmax_loss(*given, loss_weights)
    assert_near(
        *(with_gradients(one, inputs) for one in (found, softmax_loss_reference(*given, loss_weights))),
        TOLERANCES[dtype],
    )


def enable_fast_path(config, dtype=torch.float32, **keys):
    updater = Updater(build(config).to(DEVICE), nmt.SGDConfig(), 0.1, dtype)
    loop = nmt.LoopConfig(**{"max_steps": 10} | keys)
    return fast_path.enable_fast_path(updater, loop, PAIRS, 64, Ranks(DEVICE), 0.0), updater


@pytest.mark.parametrize("name", MODELS)
def test_built_in_models_get_the_kernels_and_the_eager_gradients(name, caplog):
    batching, updater = enable_fast_path(config := MODELS[name].replace(dropout=0.0))
    model, eager = updater.model, build(config).to(DEVICE)
    eager.load_state_dict(model.state_dict())
    assert type(model.head.backend) is (
        Backend if name == "example" or model.head.reads_memory else TritonTrainingBackend
    )
    assert batching.is_varlen == model.supports_varlen and not caplog.messages
    batches = (PAIRS.batch(np.arange(4), DEVICE, 2.0, is_varlen) for is_varlen in (batching.is_varlen, False))
    found, expected = map(partial(loss_and_gradients, dtype=torch.float32), (model, eager), batches)
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "example"])
def test_the_parity_check_runs_in_training_mode_without_dropout_and_restores_it(name):
    rates = {key: 0.3 for key in MODELS[name].options() if "dropout" in key}
    model, batch = build(MODELS[name].replace(**rates)), PAIRS.batch(np.arange(4), torch.device("cpu"))
    before, modes = copy.deepcopy(model).train(), []
    model.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    assert_close(loss_and_gradients(model, batch, torch.float32)[0], copy.deepcopy(before).eval()(batch, 0.1).total)
    losses = [torch.manual_seed(0) and one(batch).total for one in (model, before)]
    assert modes == [True, True] and losses[0] == losses[1]


def test_skip_padding_false_keeps_padded_batches():
    assert enable_fast_path(MODELS["transformer"])[0].is_varlen
    assert not enable_fast_path(MODELS["transformer"], skip_padding=False)[0].is_varlen


def test_skip_padding_is_not_ignored_silently(caplog):
    assert not enable_fast_path(MODELS["transformer-distance-copy"], skip_padding=True)[0].is_varlen
    assert "skip_padding has no effect" in caplog.text


def test_the_parity_check_takes_no_more_tokens_than_a_micro_batch():
    long, seen = token_pairs(*(random_ids([250, *[3] * 60]) for _ in "st")), []
    updater = Updater(build(MODELS["transformer"]).to(DEVICE), nmt.SGDConfig(), 0.1, torch.float32)
    updater.model.register_forward_pre_hook(lambda _, given: seen.append(given[0].target.numel()))
    loop = nmt.LoopConfig(max_steps=1, micro_batch_tokens=100, recompute=True)
    assert fast_path.enable_fast_path(updater, loop, long, 4096, Ranks(DEVICE), 0.0) == (100, True) and max(seen) <= 100


def without_a_gradient_for_queries(attend, query, *others):
    return attend(query.detach(), *others)


@pytest.mark.parametrize(
    ("module", "name", "broken", "cause"),
    [
        (varlen, "attention", without_a_gradient_for_queries, "differ"),
        (varlen, "attention", lambda attend, *given: attend(*given) * torch.nan, "differ"),
        (loss, "softmax_loss", lambda fused, *given: fused(*given[:3], 0.0, *given[4:]), "differ"),
        (loss, "softmax_loss", lambda *_: 1 / 0, "ZeroDivisionError"),
        (None, "triton", None, "triton"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_or_missing_kernel_gives_one_warning_and_the_eager_path(
    monkeypatch, caplog, module, name, broken, cause
):
    if module:
        monkeypatch.setattr(module, name, partial(broken, getattr(module, name)))
    else:
        for imported in [one for one in sys.modules if one.startswith("nmt.ops.cuda")]:
            monkeypatch.delitem(sys.modules, imported)
        monkeypatch.setitem(sys.modules, name, None)
    batching, updater = enable_fast_path(MODELS["transformer"])
    (message,) = caplog.messages
    assert "plain PyTorch" in message and cause in message
    assert not batching.is_varlen and type(updater.model.head.backend) is Backend


@pytest.mark.parametrize(
    ("keys", "compiles"),
    [({}, False), ({"max_steps": None, "max_minutes": 60}, True), ({"max_steps": 10**6, "compile": False}, False)],
)
def test_only_a_long_run_compiles_and_it_does_so_into_whole_graphs(monkeypatch, caplog, keys, compiles):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    enable_fast_path(MODELS["transformer"], **keys)
    assert bool(graphs) == compiles and "without" not in caplog.text


def test_a_failure_to_compile_gives_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    batching, updater = enable_fast_path(MODELS["transformer"], max_steps=10**6)
    assert "without torch.compile: ZeroDivisionError" in caplog.text
    assert not updater.update([PAIRS.batch(np.arange(4), DEVICE, is_varlen=batching.is_varlen)], 0.1).skipped


@pytest.mark.parametrize("keys", [{"max_steps": 10**6}, {"compile": True, "skip_padding": False, "recompute": True}])
def test_layers_that_compile_wrongly_give_one_warning_and_the_eager_gradients(monkeypatch, caplog, keys):
    monkeypatch.setattr(torch, "compile", lambda layer, **_: lambda x, *others: layer(x.detach(), *others))
    _, updater = enable_fast_path(MODELS["transformer"], **keys)
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "without torch.compile: MismatchError" in warning
    (eager := build(MODELS["transformer"]).to(DEVICE)).load_state_dict(updater.model.state_dict())
    batch = PAIRS.batch(np.arange(4), DEVICE)
    assert_close(*(loss_and_gradients(one, batch, torch.float32) for one in (updater.model, eager)), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("free", "asked", "expected"), [(2**40, None, 64), (0, None, 16), (2**40, 20, 20)])
def test_micro_batches_follow_the_free_memory(monkeypatch, free, asked, expected):
    monkeypatch.setattr("nmt.train.perf.memory.free_memory", lambda _: free)
    monkeypatch.setitem(fast_path._MICRO_BATCH_TOKENS, DEVICE.type, 16)
    assert enable_fast_path(MODELS["transformer"], micro_batch_tokens=asked)[0].micro_tokens == expected


def test_a_run_on_the_fast_path_has_the_eager_losses(short_corpus, tmp_path, monkeypatch, caplog):
    losses = []
    for gpu in (DEVICE.type, None):
        monkeypatch.setattr(fast_path, "_GPU", gpu)
        config = small_run(short_corpus, tmp_path / str(gpu), max_steps=3, log_every=1)
        config.model = config.model.replace(dropout=0, attention_dropout=0, activation_dropout=0)
        config.data.batch_tokens = 48
        losses.append([event["loss"] for event in events(nmt.fit(replace(config, devices=str(DEVICE))), "log")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and "plain PyTorch" not in caplog.text
