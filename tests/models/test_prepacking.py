"""Decoding with prepacked weights, in each precision, from the model to the command."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import MODELS, UNSEEN, build, small_run, write_lines
from int8_reference import check_int8_layers, use_the_stacks_norm
from memory_model import MemoryModel
from torch.testing import assert_close

import nmt
from nmt.models import transformer
from nmt.models.prepacking import cpu_backend, use_backend
from nmt.ops.cpu import native
from nmt.parallel.devices import choose_dtype

LINES = [source for source, _ in UNSEEN]


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    """Its heads are wide enough for the attention kernel."""
    config = small_run(corpus, tmp_path_factory.mktemp("wide"), max_steps=250, valid_every=250)
    config.model = nmt.TransformerConfig(encoder_layers=1, decoder_layers=1, width=64, feed_forward=128, heads=2)
    config.model.dropout, config.optim.lr = 0, 0.006
    return nmt.fit(config)


def prepack(model, dtype):
    use_backend(model, cpu_backend(model, dtype))


def load(folder, precision="int8", devices="cpu"):
    return nmt.Translator.load(folder, devices=devices, precision=precision)


def results(translator, **options):
    return [(best.text, best.score) for best, *_ in translator.search(LINES, **options)]


@torch.inference_mode()
def log_probs(model):
    torch.manual_seed(1)
    state = model.start(model.encode(torch.randint(4, 40, (3, 6)), torch.arange(6) < torch.tensor([[6], [2], [4]])), 2)
    hidden = torch.cat([model.advance(torch.randint(4, 40, (3, 2, 1)), state) for _ in range(4)], dim=2)
    return model.head.log_probs(hidden, state.memory)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("has_kernels", [True, False])
def test_every_architecture_can_be_prepacked(name, has_kernels, monkeypatch):
    model = build(MODELS[name], size=40)
    with native.using(None):
        expected = log_probs(model)
    with native.using(native.kernels() if has_kernels else None):
        prepack(fp32 := copy.deepcopy(model), torch.float32)
        assert_close(log_probs(fp32), expected, atol=1e-4, rtol=1e-4)
        layers = check_int8_layers(monkeypatch)
        prepack(model, torch.int8)
        assert 1e-4 < (log_probs(model) - expected).abs().median() < 0.1  # the error of quantization itself
        assert any(layer.calls for layer in layers)


@pytest.mark.parametrize("has_kernels", [True, False])
@torch.no_grad()
def test_outlier_activations_do_not_spoil_an_int8_output_layer(has_kernels):
    """As in T5. The first input has the same weight for every token."""
    torch.manual_seed(0)
    sizes = torch.tensor([1000.0, 300, 100] + [1] * 61)
    weight, hidden = torch.randn(50, 64) / sizes / 8 + torch.randn(64) / 8, torch.randn(9, 64) * sizes
    weight[:, 0] = 0.5
    head = nmt.SoftmaxHead(torch.nn.Parameter(weight), torch.nn.Parameter(torch.randn(50)))
    expected = (hidden.double() @ weight.double().T + head.bias).log_softmax(-1).float()
    with native.using(native.kernels() if has_kernels else None):
        prepack(head, torch.int8)
        assert_close(head.log_probs(hidden, None), expected, atol=0.07, rtol=0)


@torch.inference_mode()
def test_encoding_in_slices_matches_encoding_the_whole_batch(monkeypatch):
    model, source = build(MODELS["transformer-distance-copy"]), torch.randint(20, (7, 9))
    mask = torch.arange(9) < torch.tensor([1, 2, 2, 9, 5, 8, 3])[:, None]
    expected = model.encode(source, mask).states[mask]
    for tokens in (1, 12, 62):
        monkeypatch.setattr(transformer, "_TOKENS_PER_SLICE", tokens)
        assert_close(model.encode(source, mask).states[mask], expected)


@pytest.mark.slow
@pytest.mark.parametrize("beam", [1, 4])
def test_fp32_kernels_match_the_reference_and_int8_is_close(folder, beam):
    with native.using(None):
        texts, scores = zip(*results(load(folder, "fp32"), beam=beam), strict=True)
        reference_int8 = results(load(folder), beam=beam)
    assert load(folder, "fp32").translate(LINES, beam=beam) == list(texts) and len(set(texts)) > 60
    for actual in (reference_int8, results(load(folder), beam=beam)):  # a model this weak has many near ties
        assert sum(text == expected for (text, _), expected in zip(actual, texts, strict=True)) > 0.7 * len(LINES)
        assert (torch.tensor([score for _, score in actual]) - torch.tensor(scores)).abs().median() < 0.005


@pytest.mark.parametrize("beam", [1, 4])
def test_int8_translations_and_scores_are_those_of_integer_arithmetic(folder, kernels, beam, monkeypatch):
    use_the_stacks_norm(monkeypatch)
    fused = results(load(folder), beam=beam)
    layers = check_int8_layers(monkeypatch)
    assert results(load(folder), beam=beam) == fused
    assert len(layers) == 14 and all(layer.calls for layer in layers)


@pytest.mark.slow
@pytest.mark.skipif(not native.supported(), reason="the rounding of torch's GEMMs depends on the batch size")
@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.usefixtures("always_drafts")
def test_a_result_does_not_depend_on_the_batch_or_the_number_of_devices(folder, beam):
    together = results(translator := load(folder), beam=beam)
    assert results(translator, beam=beam, batch_size=1) == together
    assert results(load(folder, "fp32"), beam=beam) != together
    if beam == 1:
        assert translator.translate(LINES, draft="source", task="translate") == [text for text, _ in together]
    else:
        with load(folder, devices=2) as two:
            assert results(two, beam=beam, batch_size=9) == together


def test_bf16_scores_are_close_to_fp32(folder):
    scores = [torch.tensor([score for _, score in results(load(folder, precision))]) for precision in ("fp32", "bf16")]
    assert 0 < (scores[0] - scores[1]).abs().median() < 0.005


def test_a_loaded_model_no_longer_needs_its_file(folder, tmp_path):
    translator = load(copied := shutil.copytree(folder, tmp_path / "model"))
    expected = translator.translate(LINES)
    with (copied / "model.safetensors").open("r+b") as file:
        file.write(bytes((copied / "model.safetensors").stat().st_size))
    assert translator.translate(LINES) == expected


def test_a_plain_linear_layer_in_int8_keeps_its_weight_and_its_hooks(monkeypatch):
    shared, x, seen = torch.nn.Linear(16, 16), torch.randn(3, 16), []
    shared.register_forward_hook(lambda _, __, output: seen.append(output))
    expected, layers = (model := torch.nn.Sequential(shared, shared))(x), check_int8_layers(monkeypatch)
    prepack(model, torch.int8)
    assert 0 < (model(x) - expected).abs().max() < 0.05 and len(seen) == 4
    assert [layer.calls for layer in layers] == [2]
    assert model[0] is model[1] and model[0].weight is shared.weight


@pytest.mark.parametrize("name", MODELS)
def test_the_callers_autocast_does_no_harm(name):
    expected = log_probs(model := build(MODELS[name], size=40))
    prepack(model, torch.float32)
    with torch.autocast("cpu"):
        assert (log_probs(model) - expected).abs().median() < 0.05


def test_the_kernels_buffers_stay_on_the_cpu_whatever_the_default_device():
    model = build(MODELS["transformer"], size=40)
    hidden = torch.randn(3, model.head.weight.size(1))
    expected = model.head.log_probs(hidden, None).topk(2)
    with torch.device("meta"), torch.inference_mode():
        prepack(model, torch.float32)
        actual = model.head.backend.top_k(model.head.log_probs(hidden, None), 2)
    assert_close(actual, tuple(expected))


class SharpHead(nmt.SoftmaxHead):
    def _logits(self, hidden, sharpness):
        return sharpness * hidden @ self.weight.T

    def log_probs(self, hidden, memory):
        return (super().log_probs(hidden, memory) + self._logits(hidden, 2)).log_softmax(-1)


class ViewKeepingModel(MemoryModel):
    """It reads a parameter as it is built, and keeps a view of one."""

    def __init__(self, source, target, joint):
        super().__init__(source, target, joint, width=16)
        self.extra = torch.nn.Parameter(torch.full((3,), torch.nan))
        assert torch.nn.init.normal_(self.extra).isfinite().all()
        self.view, self.head = self.slot_queries.data[0], SharpHead(self.head.weight)

    def start(self, memory, beams):
        assert torch.equal(self.view, self.slot_queries[0])
        return super().start(memory, beams)


def test_loading_keeps_a_custom_models_init_views_and_head(short_corpus, tmp_path):
    folder = nmt.fit(replace(small_run(short_corpus, tmp_path, max_steps=1), model=ViewKeepingModel, precision="fp32"))
    scores = []
    for kernels in (None, native.kernels()):
        with native.using(kernels):
            translator = nmt.Translator.load(folder, devices="cpu", precision="fp32", allow_code=True)
            scores.append([score for _, score in results(translator, beam=1, max_output_length=3)])
    assert_close(*scores, atol=1e-4, rtol=1e-4)


def test_the_command_takes_int8(folder, run, tmp_path):
    options = (f"model={folder}", f"input={write_lines(tmp_path / 'in', LINES)}", "devices=cpu", "precision=int8")
    assert run("translate", *options).splitlines() == load(folder).translate(LINES)


def test_int8_is_rejected_for_training_and_on_a_gpu(short_corpus, tmp_path):
    with pytest.raises(nmt.UserError, match="precision"):
        nmt.fit(replace(small_run(short_corpus, tmp_path), precision="int8"))
    with pytest.raises(nmt.UserError, match="devices=cpu"):
        choose_dtype("int8", [torch.device("cuda", 0)])
