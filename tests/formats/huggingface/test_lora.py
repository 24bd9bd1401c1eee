"""A merged LoRA adapter gives the logits of PEFT's unmerged model."""

import shutil

import multilingual
import pytest
import torch
from helpers import UNSEEN, small_run
from pretrained import checkpoint, copy_of, edit_json, pytestmark, save_adapter
from safetensors.torch import load_file

import nmt
from nmt.formats.model_folder import load_spec
from tools.bench.quality.pretrained import load_theirs

pytestmark = [pytestmark, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
SOURCE, TARGET = "A dog runs.", "Ein Hund"
ATTENTION = ["q_proj", "v_proj"]


@torch.no_grad()
def assert_merged(folder, theirs, base):
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
        tokenizer, model = translator.tokenizer, translator.model
        source = torch.tensor([tokenizer.encode(SOURCE, add_eos=True)])
        target = torch.tensor([[tokenizer.vocabulary.bos, *tokenizer.target.encode(TARGET)]])
        hidden = model.decode(target, target >= 0, model.encode(source, source >= 0)).hidden
    inputs = {"input_ids": source, "attention_mask": source >= 0, "decoder_input_ids": target}
    expected = theirs(**inputs).logits
    torch.testing.assert_close(model.head.logits(hidden), expected, atol=5e-4, rtol=0)
    if base:
        assert not torch.allclose(load_theirs(base)[0](**inputs).logits, expected, atol=0.01), (
            "the adapter does nothing"
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t5", {}),
        ("flan", {"target_modules": "all-linear", "use_rslora": True}),
        ("flan", {"target_modules": ["k", "wo"], "modules_to_save": ["lm_head"]}),
        ("t5", {"target_modules": ["lm_head", "embed_tokens"]}),
        ("t5", {"target_modules": ["q", "embed_tokens"], "use_dora": True}),
        ("bart", {"target_modules": ATTENTION, "bias": "all"}),
        ("bart", {"target_modules": ["fc1", "k_proj"], "use_dora": True}),
        ("marian", {"target_modules": ["fc2"], "lora_bias": True}),
        (
            "nllb",
            {"target_modules": ATTENTION, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"0.self_attn.q_proj": 9}},
        ),
        ("mbart50", {"target_modules": ATTENTION, "modules_to_save": ["layernorm_embedding"]}),
    ],
)
def test_logits_match_pefts(name, options, tmp_path):
    base = multilingual.published(name) if name in multilingual.MAKERS else checkpoint(name)
    assert_merged(tmp_path, save_adapter(base, tmp_path, **options), base)


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
def test_an_adapter_that_adds_a_language(saved, tmp_path):
    model, tokenizer = load_theirs(multilingual.published("nllb"))
    tokenizer.add_tokens(["tyv_Cyrl", "lez_Cyrl", "kbd_Cyrl"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = save_adapter(model, tmp_path, target_modules=ATTENTION, modules_to_save=saved)
    tokenizer.save_pretrained(tmp_path)
    assert_merged(tmp_path, theirs, None)
    assert "kbd_Cyrl" in load_spec(tmp_path).tokenizers.target.vocabulary.language_names


def test_an_export_keeps_a_head_that_an_adapter_untied(tmp_path):
    theirs = save_adapter(checkpoint("t5"), tmp_path / "adapter", target_modules=["q", "lm_head"])
    assert_merged(nmt.export(tmp_path / "adapter", tmp_path / "out", format="transformers"), theirs, checkpoint("t5"))


def test_a_pickled_adapter_beside_its_base_model(tmp_path):
    theirs = save_adapter(checkpoint("bart"), folder := copy_of("bart", tmp_path), target_modules=ATTENTION)
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone")
    assert_merged(folder, theirs, checkpoint("bart"))


def test_a_relative_base_and_the_adapters_own_tokenizer(tmp_path):
    base = copy_of("t5", tmp_path)
    theirs = save_adapter(base, folder := tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="../t5")
    (tokenizer := load_theirs(base)[1]).add_tokens(["[fix]"])
    tokenizer.save_pretrained(folder)
    assert_merged(folder, theirs, base)
    assert load_spec(folder).tokenizers.source.encode(["[fix]"]) == [tokenizer.encode("[fix]")[:-1]]


def test_fine_tuning_starts_from_the_merged_weights(short_corpus, tmp_path):
    save_adapter(checkpoint("t5"), adapter := tmp_path / "adapter")
    config = small_run(short_corpus, tmp_path / "run", max_steps=1)
    config.init, config.model, config.optim.lr, config.data.grow_vocab = (
        str(adapter),
        nmt.TransformerConfig(),
        1e-9,
        False,
    )
    sources, targets = zip(*UNSEEN[:2], strict=True)
    with nmt.Translator.load(adapter, precision="fp32") as before:
        expected = [one.score for one in before.score(sources, targets, raw=True)]
    tuned = nmt.fit(config)
    shutil.rmtree(adapter)
    with nmt.Translator.load(tuned, precision="fp32") as after:
        assert [one.score for one in after.score(sources, targets, raw=True)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type=PREFIX_TUNING, which nmt cannot merge"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa_niter_4"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"base_model_name_or_path": "/home/someone/t5"}, "set base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "set base_model_name_or_path"),
        ({"base_model_name_or_path": "bart"}, "is for another model: its base has no"),
        ({"base_model_name_or_path": "flan"}, "is for another model"),
        ({"lora_alpha": "many"}, "is damaged"),
    ],
)
def test_what_cannot_be_merged_is_named(changes, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(checkpoint("bart").parent)
    checkpoint("flan"), save_adapter(checkpoint("t5"), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(nmt.UserError, match=expected):
        load_spec(tmp_path)
