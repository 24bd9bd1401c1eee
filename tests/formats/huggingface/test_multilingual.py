"""NLLB, M2M-100, mBART, mBART-50, mT5 and MADLAD-400 give the tokens, logits and outputs that transformers gives."""

import json
from itertools import pairwise

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from multilingual import ALL_TEXTS, CODES, MAKERS, TEXTS, copy_of, our_options, published, resaved, their_inputs
from pretrained import edit_json, pytestmark  # noqa: F401

import nmt
from nmt.formats.model_folder import load_spec
from tools.bench.quality.pretrained import load_theirs, logit_difference

DIRECTIONS = list(pairwise([*TEXTS, "en"]))
LAYOUTS = [published, resaved]
LIMIT = 10


def load(folder, **options):
    return nmt.Translator.load(folder, devices="cpu", **{"precision": "fp32"} | options)


def assert_same_tokens(name, folder, texts, theirs=None):
    theirs, ours = theirs or transformers.AutoTokenizer.from_pretrained(folder), load_spec(folder).tokenizers
    for source, target in DIRECTIONS:
        if name in CODES:
            theirs.src_lang, theirs.tgt_lang = CODES[name][source], CODES[name][target]
        pair = ours.in_languages(source, target)
        for side, expected in ((pair.source, theirs(texts)), (pair.target, theirs(text_target=texts))):
            assert list(map(side.vocabulary.with_eos, side.encode(texts))) == expected.input_ids
        decoded = theirs.batch_decode(expected.input_ids, skip_special_tokens=True)
        assert pair.target.decode(expected.input_ids) == [text.strip() for text in decoded]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MAKERS)
def test_tokens_match_in_five_scripts(name, layout):
    unknown = [] if name in ("mt5", "madlad") else ["a 😀 dog ℃"]  # transformers 5 loses their byte pieces and <unk>
    assert_same_tokens(
        name, layout(name), [*ALL_TEXTS, "", "Ａ  dog", "<2de> Hund" if name == "madlad" else "a", *unknown]
    )


@pytest.mark.parametrize("name", ["nllb", "mbart", "madlad"])
def test_sentencepiece_files_alone_are_enough(name, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(published(name))
    assert_same_tokens(name, copy_of(name, tmp_path, ["tokenizer.json"]), ALL_TEXTS, theirs)


def test_a_tokenizer_that_marks_only_the_first_word(tmp_path):
    """As transformers 4 saves one with legacy=False."""
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    edit_json((folder := copy_of("madlad", tmp_path)) / "tokenizer.json", pre_tokenizer=metaspace)
    assert_same_tokens("madlad", folder, ALL_TEXTS)


def test_mt5_spells_unknown_characters_in_bytes():
    tokenizer = load_spec(published("mt5")).tokenizers.source
    assert tokenizer.decode(tokenizer.encode(["a 😀 dog"])) == ["a 😀 dog"]


def test_nllbs_legacy_order_of_the_source(tmp_path):
    edit_json((folder := copy_of("nllb", tmp_path)) / "tokenizer_config.json", legacy_behaviour=True)
    assert_same_outputs("nllb", folder)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MAKERS)
def test_logits_match(name, layout):
    languages = (CODES[name]["ru"], CODES[name]["hi"]) if name in CODES else None
    assert logit_difference(layout(name), list(pairwise(ALL_TEXTS)), languages) < 2e-4


def generate(name, model, tokenizer, source, target):
    """Their tokens under our limits: no padding or id without a token, some text, and at most LIMIT tokens of it."""
    eos, start = model.config.eos_token_id, 1 + (name in CODES and name != "mbart")
    unused = [model.config.pad_token_id, *range(len(tokenizer), model.config.vocab_size)]

    def limit(ids, scores):
        scores[:, [*unused, *[eos] * (ids.size(1) == start)]] = -torch.inf
        if ids.size(1) >= LIMIT + start:
            scores[:, torch.arange(scores.size(1)) != eos] = -torch.inf
        return scores

    inputs = their_inputs(name, tokenizer, TEXTS[source], source, target)
    output = model.generate(**inputs, max_new_tokens=LIMIT + 3, logits_processor=[limit])
    return [tuple(ids[: ids.index(eos)]) for ids in output[:, 1:].tolist()]


def assert_same_outputs(name, folder):
    (model, tokenizer), seen = load_theirs(folder), set()
    with load(folder) as translator:
        for source, target in DIRECTIONS:
            options = our_options(name, source, target) | {"beam": 1, "max_output_length": LIMIT, "raw": True}
            ours = [best for best, *_ in translator.search(TEXTS[source], **options)]
            expected = generate(name, model, tokenizer, source, target)
            assert [one.tokens for one in ours] == expected
            texts = tokenizer.batch_decode(list(map(list, expected)), skip_special_tokens=True)
            assert name == "mt5" or [one.text.split() for one in ours] == [text.split() for text in texts]
            seen.update(expected)
    assert len(seen) > len(DIRECTIONS), "the model ignores its source"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MAKERS)
def test_greedy_outputs_match(name, layout):
    assert_same_outputs(name, layout(name))


@pytest.mark.parametrize("name", CODES)
def test_language_tokens_in_the_text_stay_text(name):
    tokenizer = load_spec(published(name)).tokenizers.source
    languages = dict(tokenizer.vocabulary.languages)
    assert all(
        {*languages.values()}.isdisjoint(ids[1:]) for ids in tokenizer.encode([f"a {one} b" for one in languages])
    )


@pytest.mark.parametrize(
    ("name", "file", "key"),
    [("mbart", "config.json", "decoder_start_token_id"), ("mbart50", "generation_config.json", "forced_bos_token_id")],
)
def test_a_model_for_one_pair_has_its_languages_as_defaults(name, file, key, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_json(folder / file, **{key: dict(load_spec(folder).tokenizers.target.vocabulary.languages)["ru_RU"]})
    (folder / "tokenizer_config.json").write_text('{"src_lang": "de_DE"}')
    with load(folder) as translator, load(published(name)) as general:
        for options in ({}, {"target_lang": "hi"}):
            expected = general.translate(TEXTS["de"], **{"source_lang": "de", "target_lang": "ru"} | options)
            assert translator.translate(TEXTS["de"], **options) == expected


def test_a_language_that_a_user_added_in_transformers(tmp_path):
    model, tokenizer = load_theirs(published("nllb"))
    tokenizer.add_tokens(["tyv_Cyrl"], special_tokens=True)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    with load(tmp_path) as translator:
        ((best, *_),) = translator.search(["A dog."], source_lang="en", target_lang="Tuvinian")
    assert best.tokens[0] == tokenizer.convert_tokens_to_ids("tyv_Cyrl")


def test_a_tokenizer_of_another_family_is_rejected(tmp_path):
    edit_json((folder := copy_of("mbart50", tmp_path)) / "tokenizer_config.json", tokenizer_class="BartphoTokenizer")
    with pytest.raises(nmt.UserError, match="BartphoTokenizer is none of"):
        load(folder)


def test_transposed_matrices_in_a_pickle(tmp_path):
    """As the converter from TensorFlow wrote mT5's."""
    weights = torch.load(path := copy_of("mt5", tmp_path) / "pytorch_model.bin")
    torch.save({name: one.T.contiguous().T if one.dim() == 2 else one for name, one in weights.items()}, path)
    assert logit_difference(path.parent, list(pairwise(ALL_TEXTS))) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mbart", "mbart50"])
def test_mbarts_real_sentencepiece_model(name, real_data, tmp_path):
    """XLM-R has the same 250,000 pieces."""
    try:
        pieces = hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    except Exception as error:
        pytest.skip(f"cannot download XLM-R's tokenizer: {error}")
    folder = copy_of(name, tmp_path, ["*.model", "tokenizer.json", "*.bin"])
    (folder / "sentencepiece.bpe.model").symlink_to(pieces)
    fields = json.loads((folder / "config.json").read_bytes()) | {"vocab_size": 250_027 if name == "mbart" else 250_054}
    transformers.MBartForConditionalGeneration(transformers.MBartConfig(**fields)).save_pretrained(folder)
    news = [
        line for code in ("en", "de", "zh") for line in (real_data / f"ntrex/news.{code}").read_text().splitlines()[:40]
    ]
    assert_same_tokens(name, folder, [*ALL_TEXTS, *map(str.strip, news)])
    assert dict(load_spec(folder).tokenizers.source.vocabulary.languages)["ro_RO"] == 250_020  # as in mbart-large-en-ro
