"""Exported models give nmt's tokens, scores and greedy text in transformers and in CTranslate2."""

import json
import sys
from functools import cache

import ctranslate2
import multilingual
import pretrained
import pytest
import torch
import transformers
from helpers import PAIRS, SMALL_MODEL, UNSEEN, small_run
from multilingual import CODES, TEXTS, our_options, their_inputs
from pretrained import pytestmark  # noqa: F401
from sentencepiece import SentencePieceProcessor

import nmt
from nmt.formats.model_folder import ModelSpec, load_spec, read_tensors, save_model
from tools.bench.quality.pretrained import load_theirs

IMPORTS = [*pretrained.MAKERS, *multilingual.MAKERS]
LINES, LIMIT = [source for source, _ in UNSEEN[:6]], 8
NEW_CHARACTERS = "Żółw ślęczy."


def original(name):
    return multilingual.published(name) if name in multilingual.MAKERS else pretrained.checkpoint(name)


def greedy(folder, lines, **options):
    with nmt.Translator.load(folder, devices="cpu", precision="fp32") as translator:
        return [
            best for (best,) in translator.search(lines, beam=1, raw=True, **{"max_output_length": LIMIT} | options)
        ]


def in_transformers(folder, lines, name="", limit=LIMIT):
    model, info = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = their_inputs(name, tokenizer, lines, "de", "ru")
    forced = int("forced_bos_token_id" in inputs or name.startswith("bart"))
    output = model.generate(**inputs, max_new_tokens=limit + forced, max_length=None, min_new_tokens=1 + forced)
    texts = tokenizer.batch_decode(output, skip_special_tokens=True)
    return [" ".join(text.replace("<pad>", "").split()) for text in texts]  # Marian skips only the source's


def texts(hypotheses):
    return [" ".join(one.text.split()) for one in hypotheses]


def options_for(name):
    return our_options(name, "de", "ru") if name in multilingual.MAKERS else {}


@pytest.mark.parametrize("name", IMPORTS)
def test_an_import_goes_back_to_its_family_unchanged(name, tmp_path):
    out = nmt.export(folder := original(name), tmp_path / "out", format="transformers")
    (before, tokenizer), (after, exported) = load_theirs(folder), load_theirs(out)
    assert type(after) is type(before)
    lines = multilingual.ALL_TEXTS if name in multilingual.MAKERS else LINES
    inputs, expected = (their_inputs(name, one, lines, "de", "ru") for one in (exported, tokenizer))
    torch.testing.assert_close(inputs, expected)
    arguments = inputs["input_ids"], inputs["attention_mask"], inputs["input_ids"][:, :5] % 50
    torch.testing.assert_close(after(*arguments).logits, before(*arguments).logits)
    assert texts(greedy(out, lines, **options_for(name))) == texts(greedy(folder, lines, **options_for(name)))


@pytest.mark.parametrize("name", ["mt5", "madlad"])
def test_a_t5_that_is_tied_and_not_scaled(name, tmp_path):
    """As transformers 5 builds a new one."""
    model, tokenizer = load_theirs(original(name))
    model.lm_head.weight = model.shared.weight
    model.save_pretrained(folder := tmp_path / "tied"), tokenizer.save_pretrained(folder)
    out = nmt.export(folder, tmp_path / "out", format="transformers")
    ids = torch.tensor([[5, 9, 40, 2]])
    torch.testing.assert_close(load_theirs(out)[0](ids, labels=ids).logits, model(ids, labels=ids).logits)
    assert load_spec(out).config == load_spec(folder).config and load_spec(out).config.tied_output


@cache
def fine_tuned(name, parent):
    """Two steps on text with characters that the vocabulary lacks."""
    pairs = [*zip(TEXTS["de"], TEXTS["ru"], strict=True), (NEW_CHARACTERS, NEW_CHARACTERS)]
    config = nmt.TrainConfig(
        out=str(parent / f"tuned-{name}"), init=str(original(name)), devices="cpu", **options_for(name)
    )
    config.data.train = config.data.valid = pairs if name in multilingual.MAKERS else [*PAIRS[:3], pairs[-1]]
    config.train.max_steps, config.train.valid_init, config.precision = 2, False, "fp32"
    return nmt.fit(config)


@pytest.mark.parametrize("name", IMPORTS)
def test_a_fine_tuned_import_with_new_characters_in_transformers(name, tmp_path, tmp_path_factory):
    out = nmt.export(
        folder := fine_tuned(name, tmp_path_factory.getbasetemp()), tmp_path / "out", format="transformers"
    )
    assert json.loads((out / "config.json").read_bytes())["model_type"] == load_spec(original(name)).family
    lines = TEXTS["de"] if name in multilingual.MAKERS else LINES
    lines = [*lines, *[NEW_CHARACTERS] * (name != "mt5")]  # transformers 5 does not use mT5's byte pieces
    ours, tokenizer = load_spec(folder).tokenizers.source, transformers.AutoTokenizer.from_pretrained(out)
    assert ours.decode(ours.encode(lines[-1:])) == lines[-1:]
    assert tokenizer.unk_token_id not in tokenizer.encode(lines[-1])
    assert name == "mt5" or in_transformers(out, lines, name) == texts(greedy(folder, lines, **options_for(name)))


@pytest.mark.parametrize("name", ["nllb", "mbart", "mbart50", "m2m"])
def test_the_languages_of_fine_tuning_are_the_defaults_in_transformers(name, tmp_path, tmp_path_factory):
    folder = fine_tuned(name, tmp_path_factory.getbasetemp())
    model, tokenizer = load_theirs(nmt.export(folder, tmp_path / "out", format="transformers"))
    inputs, start = tokenizer(TEXTS["de"], padding=True, return_tensors="pt"), 1 + (name != "mbart")
    output = model.generate(**inputs, max_length=LIMIT + start)
    found = tokenizer.batch_decode(output, skip_special_tokens=True)
    assert [" ".join(text.split()) for text in found] == texts(greedy(folder, TEXTS["de"]))


@pytest.mark.parametrize("name", IMPORTS)
def test_a_fine_tuned_import_in_ctranslate2(name, tmp_path, tmp_path_factory):
    """It is called as CTranslate2's guide to transformers shows."""
    out = nmt.export(folder := fine_tuned(name, tmp_path_factory.getbasetemp()), tmp_path / "out", format="ctranslate2")
    tokenizer, lines = (
        transformers.AutoTokenizer.from_pretrained(out),
        TEXTS["de"] if name in multilingual.MAKERS else LINES,
    )
    sources = [
        tokenizer.convert_ids_to_tokens(tokenizer.encode("<2ru> " * (name == "madlad") + line)) for line in lines
    ]
    if name == "marian-separate":  # its tokenizer would name the ids as the target's
        sources = [[*tokenizer.tokenize(line), "</s>"] for line in lines]
    prefix = ["__ru__" if name == "m2m" else CODES[name]["ru"]] if name in CODES else ["<s>"] * (name == "bart")
    options = {"target_prefix": [prefix] * len(lines), "beam_size": 1, "min_decoding_length": 1 + len(prefix)}
    found = ctranslate2.Translator(str(out)).translate_batch(
        sources, max_decoding_length=LIMIT + len(prefix), **options
    )
    names = json.loads(max(out.glob("*[dt]_vocabulary.json")).read_bytes())
    ours = [[names[token] for token in one.tokens[:LIMIT]] for one in greedy(folder, lines, **options_for(name))]
    assert [one.hypotheses[0][name == "mbart" :][:LIMIT] for one in found] == ours


def random_folder(trained, folder, **options):
    spec = ModelSpec(nmt.TransformerConfig(**SMALL_MODEL | options), load_spec(trained).tokenizers, 64)
    model = spec.build().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.3)
    save_model(folder, spec, model)
    return folder


def in_ctranslate2(folder, lines, limit, **options):
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    found = ctranslate2.Translator(str(folder)).translate_batch(
        pieces.encode(lines, out_type=str), max_decoding_length=limit, **options
    )
    return [tuple(pieces.piece_to_id(one.hypotheses[0])) for one in found]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"post_norm": True, "bias": True, "activation": "swish", "output_bias": True},
        {"positions": "rotary", "norm": "rms", "gated": True, "activation": "gelu"},
        {"positions": "learned", "embedding_norm": True, "scale_embedding": False, "tied_output": False},
        {"positions": "relative", "head_width": 12, "scale_attention": False, "scale_output": True},
        {"positions": "fairseq_sinusoid", "shared_embeddings": False, "activation": "gelu_tanh", "norm_epsilon": 0.1},
    ],
)
def test_our_transformers_in_ctranslate2(options, trained, tmp_path):
    out = nmt.export(
        folder := random_folder(trained, tmp_path / "model", **options), tmp_path / "out", format="ctranslate2"
    )
    assert in_ctranslate2(out, LINES, LIMIT, beam_size=1) == [one.tokens for one in greedy(folder, LINES)]
    pieces, (sources, targets) = (
        SentencePieceProcessor(str(out / "tokenizer.model")),
        map(list, zip(*UNSEEN[:4], strict=True)),
    )
    found = ctranslate2.Translator(str(out)).score_batch(
        *(pieces.encode(side, out_type=str) for side in (sources, targets))
    )
    for theirs, ours in zip(
        found, nmt.Translator.load(folder, precision="fp32").score(sources, targets, raw=True), strict=True
    ):
        assert theirs.log_probs == pytest.approx(ours.log_probs, abs=0.15)  # it spreads the suppressed tokens' share


@pytest.mark.parametrize(
    "options", [{"post_norm": True}, {"tied_output": False, "output_bias": True, "activation": "gelu"}]
)
def test_our_transformers_in_transformers(options, trained, tmp_path):
    out = nmt.export(
        folder := random_folder(trained, tmp_path / "model", **options), tmp_path / "out", format="transformers"
    )
    assert in_transformers(out, LINES) == texts(greedy(folder, LINES))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_the_command_with_a_trained_model(precision, trained, run, tmp_path):
    expected = greedy(trained, LINES, max_output_length=60)
    run("export", f"model={trained}", "format=ctranslate2", "out=deep/ct2", f"precision={precision}")
    found = in_ctranslate2(tmp_path / "deep/ct2", LINES, 60, beam_size=1)
    assert sum(ids == one.tokens for ids, one in zip(found, expected, strict=True)) >= len(LINES) - 2 * (
        precision != "fp32"
    )
    if precision == "fp32":
        (tmp_path / "empty").mkdir()
        run("export", f"model={max(trained.glob('checkpoints/step-*'))}", "format=transformers", "out=empty")
        assert in_transformers(tmp_path / "empty", LINES, limit=60) == texts(expected)


def test_a_folder_that_does_not_name_its_family(tmp_path):
    """As earlier releases wrote it."""
    for name in ("flan", "bart", "marian"):
        spec = load_spec(original(name))
        model = spec.build_with(read_tensors(original(name), spec))
        save_model(tmp_path / name, ModelSpec(spec.config, spec.tokenizers, 64), model)
        assert (
            load_spec(nmt.export(tmp_path / name, tmp_path / f"{name}-out", format="transformers")).family
            == spec.family
        )


@pytest.mark.parametrize(
    ("format", "options", "expected"),
    [
        ("ctranslate2", {"copy": True}, "CTranslate2 cannot express a copy head"),
        ("ctranslate2", {"positions": "distance"}, "model.positions=distance"),
        ("transformers", {"positions": "rotary", "gated": True}, "model.positions=rotary and model.gated=true"),
        ("transformers", {"norm_epsilon": 0.1}, "model.norm_epsilon=0.1"),
    ],
)
def test_options_that_a_format_lacks_are_refused_by_name(format, options, expected, trained, run, tmp_path):
    folder = random_folder(trained, tmp_path / "model", **options)
    assert expected in run("export", f"model={folder}", f"format={format}", "out=out", fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda config: setattr(config, "model", nmt.LSTMConfig(width=8, embedding_width=8)), "the lstm architecture"),
        (lambda config: setattr(config.data, "tokenizer", "none"), "data.tokenizer=none"),
        (lambda config: setattr(config.data, "joint_vocab", False), "a vocabulary for each side"),
    ],
)
def test_other_models_that_transformers_lacks(change, expected, short_corpus, tmp_path):
    change(config := small_run(short_corpus, tmp_path / "run", max_steps=1))
    with pytest.raises(nmt.UserError, match=expected):
        nmt.export(folder := nmt.fit(config), tmp_path / "out", format="transformers")
    if "lstm" not in expected:
        tokenizer = nmt.Translator.load(folder).tokenizer
        translator = ctranslate2.Translator(str(nmt.export(folder, tmp_path / "out", format="ctranslate2")))
        found = translator.translate_batch(tokenizer.tokenize(LINES), beam_size=1, max_decoding_length=LIMIT)
        assert [one.hypotheses[0] for one in found] == [tokenizer.pieces(one.tokens) for one in greedy(folder, LINES)]


def test_mistakes_are_one_line_and_nothing_is_overwritten(trained, run, monkeypatch):
    def error(*arguments):
        return run("export", f"model={trained}", *arguments, fails=True)

    assert "is not an empty folder" in error("format=ctranslate2", f"out={trained}")
    assert "did you mean ctranslate2" in error("format=ctranslate", "out=new")
    assert "format=transformers or" in error("out=new")
    assert "cannot store precision=int8" in error("format=transformers", "out=new", "precision=int8")
    monkeypatch.setitem(sys.modules, "ctranslate2.specs", None)
    assert "nmt[export]" in error("format=ctranslate2", "out=new")


@pytest.mark.slow
def test_the_real_t5_small_fine_tuned(corpus, tmp_path):
    config = nmt.TrainConfig(
        out=str(tmp_path / "run"), init=str(pretrained.t5_small()), target_lang="de", devices="cpu"
    )
    config.data.train, config.data.valid = [*PAIRS[:30], (NEW_CHARACTERS, NEW_CHARACTERS)], UNSEEN[:2]
    config.train.max_steps, config.train.valid_init = 2, False
    out, lines = nmt.export(nmt.fit(config), tmp_path / "out", format="transformers"), [*LINES, NEW_CHARACTERS]
    expected = texts(greedy(config.out, lines, target_lang="de", max_output_length=40))
    assert in_transformers(out, [f"translate English to German: {line}" for line in lines], limit=40) == expected
