"""Large embeddings are kept only in prepacked form, and weights are quantized as they are read."""

import subprocess
import sys

import pytest
import torch
import transformers
from helpers import UNSEEN
from multilingual import POST_NORM, copy_of, published
from pretrained import checkpoint, pytestmark  # noqa: F401

import nmt
from nmt.formats.model_folder import load_spec, open_weights, read_tensors, save_model
from nmt.models import prepacking
from nmt.models.layers.embeddings import PrepackedEmbedding
from nmt.ops.cpu import native

LINES = [source for source, _ in UNSEEN[:12]]


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 24), (torch.bfloat16, 8), (torch.int8, 6)])
@pytest.mark.parametrize("name", ["bart", "flan", "marian-separate"])
def test_prepacked_embeddings_are_the_stored_ones_up_to_rounding(name, dtype, bits, kernels, monkeypatch):
    monkeypatch.setattr(prepacking, "_MIN_PREPACKED_TABLE", 1000)
    spec = load_spec(folder := checkpoint(name))
    plain, model = spec.build_with(read_tensors(folder, spec)), spec.build_empty()
    backend = prepacking.cpu_backend(
        model, torch.float32 if dtype == torch.bfloat16 and not kernels.decodes_in(dtype) else dtype
    )
    prepacking.use_backend(model, backend, spec.attach_weights(model, open_weights(folder, spec)))
    assert not hasattr(model.head, "weight")
    for side in ("source_embedding", "target_embedding"):
        table, expected = getattr(model, side), getattr(plain, side).weight.detach()
        ids = torch.randint(len(expected), (3, 200))
        assert isinstance(table, PrepackedEmbedding)
        torch.testing.assert_close(table(ids), expected[ids], rtol=0, atol=expected.abs().max() * 2.0 ** (1 - bits))
    hidden = torch.randn(5, 16)
    torch.testing.assert_close(
        model.head.logits(hidden), plain.head.logits(hidden), rtol=0, atol=2e-5 + 2.0 ** (4 - bits)
    )


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_translations_stay_the_same(precision, trained, monkeypatch):
    def translate():
        with nmt.Translator.load(trained, devices="cpu", precision=precision) as translator:
            return translator.translate(LINES)

    expected = translate()
    monkeypatch.setattr(prepacking, "_MIN_PREPACKED_TABLE", 1000)
    assert sum(map(str.__eq__, translate(), expected)) >= len(LINES) - (precision == "int8")


_PEAK = """
import sys
import nmt
from nmt.decode.translator import Translator

def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024

Translator.load(sys.argv[1], devices="cpu", precision="int8").close()
before = peak()
Translator.load(sys.argv[2], devices="cpu", precision="int8")
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(not native.kernels(), reason="without the C++ kernels, int8 keeps the fp32 weights")
@pytest.mark.parametrize("layout", ["pickle", "fp16", "ours"])
def test_loading_in_int8_peaks_near_a_byte_for_each_weight(layout, tmp_path):
    folder = copy_of("nllb", tmp_path, ["*.bin", "config.json"])
    sizes = POST_NORM | {"d_model": 512, "encoder_ffn_dim": 4096, "decoder_ffn_dim": 4096, "encoder_layers": 6}
    model = transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(vocab_size=140_000, **sizes))
    if layout == "fp16":
        model.half().save_pretrained(folder)
    else:
        model.config.save_pretrained(folder), torch.save(model.state_dict(), folder / "pytorch_model.bin")
    if layout == "ours":
        spec = load_spec(folder)
        save_model(tmp_path / "ours", spec, spec.build_with(read_tensors(folder, spec)))
    arguments = published("nllb"), tmp_path / "ours" if layout == "ours" else folder
    assert int(subprocess.check_output([sys.executable, "-c", _PEAK, *arguments])) < 1.7 * model.num_parameters()
