"""The ways in which a checkpoint can be stored, and the errors for one that cannot be loaded."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import UNSEEN
from pretrained import checkpoint, copy_of, edit_json, pytestmark  # noqa: F401
from safetensors.torch import load_file, save_file

import nmt
from nmt.formats.huggingface.families import FAMILIES
from nmt.formats.huggingface.families.bart import BartLoader
from nmt.formats.model_folder import load_spec
from tools.bench.quality.pretrained import load_theirs, logit_difference

PAIRS = UNSEEN[:2]


def load_error(folder):
    with pytest.raises(nmt.UserError) as caught:
        nmt.Translator.load(folder, devices="cpu", precision="fp32")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["t5", "flan", "bart", "marian"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights_with_their_tied_copies(name, is_zip, tmp_path):
    weights = load_theirs(checkpoint(name))[0].state_dict()
    folder = copy_of(name, tmp_path, ["*.safetensors"])
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert logit_difference(folder, PAIRS) < 1e-4
    assert load_spec(folder).config == load_spec(checkpoint(name)).config


def test_shards(tmp_path):
    folder = copy_of("bart", tmp_path, ["*.safetensors"])
    load_theirs(checkpoint("bart"))[0].save_pretrained(folder, max_shard_size="20KB")
    first, _, *_ = sorted(folder.glob("*.safetensors"))
    assert logit_difference(folder, PAIRS) < 1e-4
    first.unlink()
    assert first.name in load_error(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"shared.weight": "../model.safetensors"})
    assert "is not in its folder" in load_error(folder)


@pytest.mark.parametrize(("name", "dtype"), [("marian", torch.float16), ("flan", torch.bfloat16)])
def test_weights_of_half_precision(name, dtype, tmp_path):
    folder = copy_of(name, tmp_path)
    load_theirs(checkpoint(name))[0].to(dtype).save_pretrained(folder)
    assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {dtype}
    assert logit_difference(folder, PAIRS) < 1e-4


def test_bart_without_its_head(tmp_path):
    """As bart-base is published: no prefix on the names, and no output bias."""
    folder = copy_of("bart", tmp_path)
    load_theirs(checkpoint("bart"))[0].model.save_pretrained(folder)
    assert logit_difference(folder, PAIRS) < 1e-4


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_leftovers_of_old_converters_are_ignored_in_every_family(name, tmp_path):
    path = copy_of(name, tmp_path) / "model.safetensors"
    leftovers = ["encoder.version", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]
    save_file(load_file(path) | {key: torch.ones(1) for key in leftovers}, path)
    assert logit_difference(path.parent, PAIRS) < 1e-4


def test_flans_config_as_transformers_4_wrote_it(tmp_path):
    path = copy_of("flan", tmp_path) / "config.json"
    fields = {key: value for key, value in json.loads(path.read_bytes()).items() if key != "scale_decoder_outputs"}
    path.write_text(json.dumps(fields | {"tie_word_embeddings": False}))
    config = load_spec(path.parent).config
    assert config == load_spec(checkpoint("flan")).config and not (config.tied_output or config.scale_output)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "flan", "bart", "marian", "marian-unshared"])
@pytest.mark.parametrize("key", ["lm_head.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"])
def test_a_stale_copy_of_a_tied_embedding_is_rejected_or_read_as_transformers_reads_it(name, key, tmp_path):
    folder = copy_of(name, tmp_path)
    weights, theirs = load_file(folder / "model.safetensors"), load_theirs(folder)[0].state_dict()
    stored = key if key in theirs else f"model.{key}"
    save_file(weights | {stored: torch.randn_like(theirs[stored]) * 0.4}, folder / "model.safetensors")
    if key == "lm_head.weight" and name != "flan":  # transformers 4 ignores it, and 5 uses it
        assert "one is stale" in load_error(folder)
        edit_json(folder / "config.json", tie_word_embeddings=False)
        if name != "t5":  # untied, transformers wants each table under its own name
            tables = {one: weight.clone() for one, weight in theirs.items() if "embed_tokens" in one}
            save_file(load_file(folder / "model.safetensors") | tables, folder / "model.safetensors")
    if key.startswith("decoder") and name in ("t5", "bart", "marian"):
        assert "one is stale" in load_error(folder)
    else:
        assert logit_difference(folder, PAIRS) < 2e-4


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_a_pickle_never_runs(tmp_path):
    folder = copy_of("t5", tmp_path, ["*.safetensors"])
    torch.save({"shared.weight": Trap(tmp_path / "sprung")}, folder / "pytorch_model.bin")
    assert "holds code" in load_error(folder) and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("model_type", "classes"),
    [("umt5", ["UMT5ForConditionalGeneration"]), ("nllb-moe", None), ("gpt2", []), ("bart", ["BartForCausalLM"])],
)
def test_other_architectures_are_rejected_by_name(model_type, classes, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "architectures": classes}))
    message = load_error(tmp_path)
    assert all(name in message for name in [f"architecture {model_type}", *(classes or []), "Marian, M2M-100, NLLB"])


class PegasusLoader(BartLoader):
    name, classes, special_ids = "Pegasus", ("PegasusForConditionalGeneration",), (0, 0, 1)
    post_norm = False

    @classmethod
    def model_options(cls, fields):
        return cls.layer_options(fields)


def test_a_new_family_needs_only_its_loader(tmp_path, monkeypatch):
    folder = copy_of("t5", tmp_path, ["*.safetensors", "config.json", "generation_config.json"])  # for its tokenizer
    layers = {"layers": 1, "ffn_dim": 24, "attention_heads": 2}
    sizes = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in layers.items()}
    config = transformers.PegasusConfig(vocab_size=200, d_model=16, scale_embedding=True, init_std=0.4, **sizes)
    transformers.PegasusForConditionalGeneration(config).save_pretrained(folder)
    monkeypatch.setitem(FAMILIES, "pegasus", PegasusLoader)
    assert logit_difference(folder, PAIRS) < 1e-4
    edit_json(folder / "config.json", model_type="gpt2")
    assert "BART and Pegasus models" in load_error(folder)


@pytest.mark.parametrize(
    ("name", "without", "expected"),
    [
        ("t5", ["config.json"], "it has no config.json"),
        ("t5", ["*.safetensors"], "needs model.safetensors or pytorch_model.bin"),
        ("t5", ["tokenizer.json", "spiece.model"], "needs tokenizer.json, or spiece.model"),
        ("bart", ["tokenizer.json", "merges.txt"], "vocab.json and merges.txt"),
        ("marian", ["target.spm"], "source.spm and target.spm and vocab.json"),
        ("marian-separate", ["target_vocab.json"], "target_vocab.json"),
    ],
)
def test_a_missing_file_is_named(name, without, expected, tmp_path):
    assert expected in load_error(copy_of(name, tmp_path, without))


@pytest.mark.parametrize(
    ("name", "without", "file"),
    [
        ("t5", [], "config.json"),
        ("t5", [], "generation_config.json"),
        ("t5", [], "model.safetensors"),
        ("t5", [], "tokenizer.json"),
        ("t5", ["tokenizer.json"], "spiece.model"),
        ("t5", ["*.safetensors"], "pytorch_model.bin"),
        ("bart", ["tokenizer.json"], "vocab.json"),
        ("marian", [], "vocab.json"),
        ("marian", [], "target.spm"),
    ],
)
def test_a_damaged_file_is_named(name, without, file, tmp_path):
    path = copy_of(name, tmp_path, without) / file
    if not path.exists():
        torch.save(load_file(checkpoint(name) / "model.safetensors"), path)
    content = path.read_bytes()
    for damaged in (content[: len(content) // 2], b"", b"[]"):
        path.write_bytes(damaged)
        assert file in load_error(path.parent)


def test_vocabularies_that_were_saved_again_are_read_or_rejected(tmp_path):
    folder, lines = copy_of("bart", tmp_path, ["tokenizer.json"]), [source for source, _ in PAIRS]
    merges = folder / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b" \r\n"))
    expected = load_spec(checkpoint("bart")).tokenizers.source.encode(lines)
    assert load_spec(folder).tokenizers.source.encode(lines) == expected
    merges.write_bytes(b"")
    assert "merges.txt is damaged" in load_error(folder)
    edit_json(folder / "vocab.json", a=7.0)
    assert "the id of 'a' is 7.0" in load_error(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "source.spm"])
def test_a_clone_without_its_large_files_is_explained(file, tmp_path):
    path = copy_of("marian", tmp_path) / file
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert load_error(path.parent) == f"{path} is only a Git LFS pointer; run git lfs pull in its folder"


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("t5", {"num_layers": 3}, "they lack encoder.block.2"),
        ("t5", {"num_layers": 1}, "has no place for encoder.block.1"),
        ("t5", {"d_ff": 32}, "has the shape [16, 24], not [16, 32]"),
        ("t5", {"d_model": "wide"}, "config.json is damaged"),
        ("t5", {"num_heads": 0}, "config.json is damaged"),
        ("bart", {"activation_function": "mish"}, "the activation 'mish'"),
        ("bart", {"decoder_attention_heads": 4}, "they must be equal"),
        ("marian", {"suppress_tokens": [999]}, "suppress_tokens holds 999"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(name, changes, expected, tmp_path):
    edit_json((folder := copy_of(name, tmp_path)) / "config.json", **changes)
    assert expected in load_error(folder)


def test_another_models_tokenizer_and_quantized_weights_are_rejected(tmp_path):
    folder = copy_of("t5", tmp_path)
    weights = load_file(checkpoint("t5") / "model.safetensors")
    save_file(weights | {"shared.weight": weights["shared.weight"][:50]}, folder / "model.safetensors")
    assert "more tokens than the model's 50 embeddings" in load_error(folder)
    save_file({name: weight.to(torch.int8) for name, weight in weights.items()}, folder / "model.safetensors")
    assert "are quantized" in load_error(folder)


def test_a_missing_extra_is_named(monkeypatch):
    folder = checkpoint("bart")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install 'nmt[pretrained]'" in load_error(folder)


@pytest.mark.slow
def test_the_command_never_imports_transformers():
    script = """
import sys
import nmt.train.fit
from nmt.cli.translate import main

for folder in sys.argv[1:]:
    sys.argv = ["nmt-translate", f"model={folder}", f"input={folder}/generation_config.json", "devices=cpu", "beam=1"]
    main()
assert "transformers" not in sys.modules
"""
    folders = [checkpoint(name) for name in ("t5", "bart", "marian")]
    result = subprocess.run([sys.executable, "-c", script, *folders], capture_output=True, check=True)
    lines = sum(len(Path(folder, "generation_config.json").read_bytes().splitlines()) for folder in folders)
    assert result.stdout.count(b"\n") == lines
