"""The Triton kernels: on a GPU if there is one, and else in Triton's interpreter. They are also compiled for GPUs."""

import copy
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from engines import assert_same, run, segments_for
from helpers import MODELS, build, random_ids, vocabulary
from kernel_cases import check_beam_updates, check_cached_attention, check_top_k
from mock_cuda import Graph, install
from processes import run_python
from torch.testing import assert_close

import nmt
from nmt.decode.engine import verify
from nmt.decode.engine.continuous import ContinuousPool
from nmt.decode.engine.cuda_graphs import Graphs
from nmt.decode.replica import Replica
from nmt.models.prepacking import use_backend
from nmt.ops.backend import Backend
from nmt.ops.linear import linear_reference
from nmt.ops.norm import normalize_reference
from nmt.parallel.devices import use_device

pytest.importorskip("triton")
from nmt.ops.cuda import attention, layers, loss, search, varlen
from nmt.ops.cuda.backend import TritonBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]  # numpy's, about NaN in the interpreter
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3} | ({torch.bfloat16: 4e-2} if DEVICE.type == "cuda" else {})
SIZES = {"encoder_layers": 1, "decoder_layers": 2, "width": 16, "feed_forward": 24, "heads": 2}
T5 = {"positions": "relative", "norm": "rms", "scale_attention": False, "scale_embedding": False, "scale_output": True}
STYLES = {
    "ours": nmt.TransformerConfig(**SIZES),
    "t5": nmt.TransformerConfig(**SIZES | T5, relative_buckets=4, relative_reach=3, head_width=6),
    "bart": nmt.TransformerConfig(**SIZES | {"decoder_layers": 1}, positions="learned", post_norm=True, bias=True),
    **{
        name: MODELS[name]
        for name in ("transformer-distance-copy", "transformer-rotary-gated", "lstm", "universal-act")
    },
}


@pytest.fixture(autouse=True)
def decoding():
    with use_device(DEVICE, "fp32"), torch.no_grad():
        yield


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    result = run_python(str(Path(__file__).parents[1] / "support" / "compile_kernels.py"), capability)
    modules = attention, layers, loss, search, varlen
    kernels = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert result.returncode == 0 and set(result.stdout.split()) == kernels and len(kernels) == 9, result.stderr


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 128, False), (4, 2, 64, True), (3, 3, 6, False), (17, 1, 40, True)], ids=str)
def test_self_and_cross_attention_over_the_kv_cache(dtype, shape):
    check_cached_attention(TritonBackend(dtype), DEVICE, dtype, *shape, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("size", "k"), [(1, 1), (5, 5), (40, 21), (1024, 2), (9001, 7), pytest.param(256_206, 5, marks=pytest.mark.slow)]
)
def test_log_softmax_with_top_k(dtype, size, k):
    check_top_k(TritonBackend(dtype), DEVICE, dtype, size, k)


@pytest.mark.parametrize(("width", "count", "steps"), [(1, 1, 9), (4, 5, 12), (3, 2, 6), (33, 34, 5)])
def test_the_beam_update(width, count, steps):
    check_beam_updates(TritonBackend(), DEVICE, width, count, steps)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("size", [1, 48, 1001])
def test_norms(dtype, size):
    x, gain, shift = (torch.randn(*shape, size).to(DEVICE, dtype) for shape in ((3, 2), (), ()))
    for bias in (shift, None):
        expected = normalize_reference(x.float(), gain.float(), None if bias is None else bias.float(), 1e-5)
        found = TritonBackend(dtype).normalize(x, gain, bias, 1e-5)
        assert_close(found.float(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("outputs", [32, 21])
@pytest.mark.parametrize("owns_residual", [False, True])
def test_linear_layers_write_only_to_a_residual_that_they_own(outputs, owns_residual):
    x, weight, residual = (torch.randn(shape, device=DEVICE) for shape in ((2, 3, 9), (outputs, 9), (2, 3, outputs)))
    for bias in (None, torch.randn(outputs, device=DEVICE)):
        layer = TritonBackend().prepack(weight, bias, owns_residual=owns_residual)
        for activation in (None, "relu", "gelu"):
            assert_close(layer(x, activation), linear_reference(x, weight, bias, activation))
            found = layer(x, activation, given := residual.clone())
            assert_close(found, linear_reference(x, weight, bias, activation, residual))
            assert owns_residual or given.equal(residual)


def with_triton(model):
    use_backend(model := copy.deepcopy(model).to(DEVICE), TritonBackend())
    return model


@pytest.mark.parametrize(
    ("style", "beam"), [("ours", 1), ("ours", 4), ("t5", 1), *((name, 2) for name in list(STYLES)[1:])]
)
def test_a_whole_search_with_refills_equals_the_reference_one(style, beam):
    model, each = build(STYLES[style]), [{}, {"prefix": [7, 7]}, {}, {}]
    segments = segments_for(random_ids([5, 1, 3, 2]), each, [6, 4, 2, 3], beam=beam, nbest=beam, batch_size=2)
    assert_same(run(with_triton(model), segments, as_on_a_gpu=True), run(model, segments), 1e-4)


@pytest.mark.parametrize("batch_tokens", [1, 9, 10**12])
def test_sources_are_encoded_in_varlen_batches_of_any_size(batch_tokens, monkeypatch):
    model, sizes = build(replace(STYLES["ours"], decoder_layers=1)), []
    segments = segments_for(random_ids([5, 1, 17, 2]), limits=[2] * 4, beam=1, batch_tokens=batch_tokens)
    prefill = ContinuousPool._prefill_varlen  # a hook on the encoder would count as a change to it
    monkeypatch.setattr(
        ContinuousPool, "_prefill_varlen", lambda pool, *given: sizes.append(given[0].shape) or prefill(pool, *given)
    )
    fast = with_triton(model)
    assert_same(run(fast, segments, as_on_a_gpu=True), run(model, segments), 1e-4)
    assert sizes == [(1, size) for size in {1: [16, 16, 16, 32], 9: [16, 16, 32]}.get(batch_tokens, [32])]


@pytest.mark.parametrize(
    "keys", [{"sample": True, "top_k": 5}, {"beam": 2, "keep_bias": 1, "no_repeat_ngram_size": 1}, {"draft": "source"}]
)
def test_other_searches_equal_the_reference_ones(keys):
    model = build(replace(STYLES["ours"], decoder_layers=1))
    segments = segments_for(random_ids([4, 2]), [{"seed": (1,)}, {"seed": (2,)}], [4, 3], **keys)
    assert_same(run(with_triton(model), segments, as_on_a_gpu=True), run(model, segments), 1e-4)


@pytest.fixture
def load(monkeypatch):
    """Load a model as on a GPU, with a shorter parity check. Returns the backend, and whether there are graphs."""
    monkeypatch.setattr(verify, "_SENTENCES", ((3, 3, 2), (2, 2, 2), (1, 2, 2), (1, 1, 2)))
    verify._warn_once.cache_clear()
    model = build(replace(STYLES["t5"], decoder_layers=1, heads=1)).to(DEVICE)

    def make_replica():
        replica = Replica(model, [vocabulary(20)], vocabulary(20))
        replica.is_async = True
        return replica

    def load(may_capture=False):
        replica, graphs = verify.select_backend([(model, torch.float32)], make_replica, may_capture)
        assert {type(module.backend) for module in model.modules() if hasattr(module, "backend")} == {
            type(replica.backend)
        }
        return type(replica.backend), bool(graphs)

    return load


def test_kernels_that_agree_with_the_reference_are_used(load, caplog):
    assert load() == (TritonBackend, False) and not caplog.messages


def without_backpointers(attend, query, fresh, cache, mask, scale):
    return attend(query, fresh, cache, mask._replace(backpointers=mask.backpointers * 0), scale)


def with_a_stale_source(attend, query, cache, mask, scale):
    """As if a refilled slot kept its first sentence's length."""
    return attend(query, cache, mask._replace(source_lengths=mask.source_lengths.clamp(min=3)), scale)


@pytest.mark.parametrize(
    ("module", "name", "broken", "cause"),
    [
        (attention, "self_attention", without_backpointers, "self-attention differs"),
        (attention, "cross_attention", with_a_stale_source, "cross-attention differs"),
        (varlen, "attention", lambda attend, *given: attend(*given[:3], None, *given[4:]), "attention differs"),
        (search, "top_k", lambda top_k, scores, k, allowed, _: top_k(scores, k, allowed, False), "top-k differs"),
        (search, "update_beams", lambda update, *given: update(*given[:-1], 9), "the beam update differs"),
        (layers, "normalize", lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_kernel_gives_one_warning_and_the_reference(load, monkeypatch, caplog, module, name, broken, cause):
    monkeypatch.setattr(module, name, partial(broken, getattr(module, name)))
    assert load() == load() == (Backend, False)
    (message,) = caplog.messages
    assert "plain PyTorch" in message and cause in message


def test_without_triton_there_is_one_warning_and_the_reference_runs(load, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("nmt.ops.cuda")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert load() == (Backend, False)
    (message,) = caplog.messages
    assert "triton" in message


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it needs fake CUDA graphs")
def test_graphs_that_give_other_results_are_not_used(load, monkeypatch, caplog):
    def with_other_weights(work):
        with monkeypatch.context() as patch:
            patch.setattr(layers, "normalize", lambda x, *_: -x)
            work()

    monkeypatch.setattr("nmt.decode.request.MIN_CAPACITY", 16)
    monkeypatch.setattr(Graph, "may_go_back", True)
    install(monkeypatch)  # which records torch's operations, and so misses the interpreted kernels
    assert load(may_capture=True) == (TritonBackend, False) and "did not stop" in caplog.text
    monkeypatch.setattr(Graphs, "capture", lambda _, work: work)
    assert load(may_capture=True) == (TritonBackend, True)
    monkeypatch.setattr(Graphs, "capture", lambda _, work: partial(with_other_weights, work))
    assert load(may_capture=True) == (TritonBackend, False) and "they give other results" in caplog.text
