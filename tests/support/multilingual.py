"""Tiny random checkpoints of the multilingual families, in the layouts of their published repositories."""

import io
import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from pretrained import POSITIONS, POST_NORM, T5, edit_json, randomize
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M_100_CODES
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

TEXTS = {
    "en": ["The train leaves at 7:45, so don't be late!", "A dog runs over the grass.", "Where is the old bridge?"],
    "de": ["Der Zug fährt um 7:45, sei pünktlich!", "Ein Hund läuft über das Gras.", "Wo ist die alte Brücke?"],
    "ru": ["Поезд уходит в 7:45, не опаздывай!", "Собака бежит по траве.", "Где старый мост?"],
    "zh": ["火车7:45出发，别迟到！", "一只狗在草地上跑。", "那座老桥在哪里？"],
    "ar": ["يغادر القطار الساعة 7:45، فلا تتأخر!", "كلب يركض على العشب.", "أين الجسر القديم؟"],
    "hi": ["ट्रेन 7:45 पर जाती है, देर मत करना!", "एक कुत्ता घास पर दौड़ता है।", "पुराना पुल कहाँ है?"],
}
ALL_TEXTS = [line for lines in TEXTS.values() for line in lines]
# Each family's own codes for the languages of TEXTS.
CODES = {
    "nllb": dict(zip(TEXTS, ["eng_Latn", "deu_Latn", "rus_Cyrl", "zho_Hans", "arb_Arab", "hin_Deva"], strict=True)),
    "m2m": {code: code for code in TEXTS},
    "mbart": dict(zip(TEXTS, ["en_XX", "de_DE", "ru_RU", "zh_CN", "ar_AR", "hi_IN"], strict=True)),
}
CODES["mbart50"] = CODES["mbart"]
MADLAD_TAGS = ["<2ar>", "<2de>", "<2en>", "<2hi>", "<2ru>", "<2translate>", "<2zh>", "<2zh_Hant>"]
_SCRATCH = TemporaryDirectory()
_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_T5_1_1 = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_heads": 3}


def _write(path, content):
    path.write_text(json.dumps(content))


def _train_pieces(path, size=230, **options):
    model = io.BytesIO()
    options |= {"vocab_size": size, "character_coverage": 1.0, "minloglevel": 2, "num_threads": 1}
    SentencePieceTrainer.train(
        sentence_iterator=iter(ALL_TEXTS * 3), model_writer=model, hard_vocab_limit=False, **options
    )
    path.write_bytes(model.getvalue())
    pieces = SentencePieceProcessor(model_proto=model.getvalue())
    return pieces.id_to_piece(list(range(len(pieces))))


def _m2m_100_model(size, **options):
    config = transformers.M2M100Config(vocab_size=size, **POST_NORM | options)
    return transformers.M2M100ForConditionalGeneration(config)


def _nllb(folder):
    pieces = _train_pieces(folder / "sentencepiece.bpe.model", model_type="bpe")
    _write(
        folder / "special_tokens_map.json", _SPECIAL | {"additional_special_tokens": NLLB_CODES, "mask_token": "<mask>"}
    )
    settings = _SPECIAL | {"src_lang": None, "tgt_lang": None, "tokenizer_class": "NllbTokenizer"}
    _write(folder / "tokenizer_config.json", settings)
    rules = json.loads(transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    tokens = {name: token for token, name in enumerate([*NLLB_CODES, "<mask>"], len(pieces) + 1)}
    special = rules["added_tokens"][:4]
    rules["added_tokens"] = special + [special[0] | {"id": token, "content": name} for name, token in tokens.items()]
    rules["model"]["vocab"] |= tokens
    _write(folder / "tokenizer.json", rules)
    return _m2m_100_model(len(pieces) + 1 + len(NLLB_CODES) + 3)


def _m2m(folder):
    """Its vocab.json has its own order, and lacks a piece."""
    pieces = _train_pieces(folder / "sentencepiece.bpe.model", model_type="bpe")
    listed = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces[3:-1])]
    _write(folder / "vocab.json", {piece: token for token, piece in enumerate(listed)})
    tokens = {"additional_special_tokens": [f"__{code}__" for code in M2M_100_CODES["m2m100"]]}
    _write(folder / "special_tokens_map.json", _SPECIAL | tokens)
    _write(folder / "tokenizer_config.json", _SPECIAL | tokens | {"src_lang": None, "tgt_lang": None})
    return _m2m_100_model(len(listed) + 100 + 8)


def _mbart_model(folder, languages):
    size = len(_train_pieces(folder / "sentencepiece.bpe.model")) + 1 + languages + 1
    options = {"max_position_embeddings": POSITIONS, "scale_embedding": True}
    return transformers.MBartForConditionalGeneration(transformers.MBartConfig(vocab_size=size, **POST_NORM | options))


def _mbart(folder):
    """It has tokenizer.json, and no tokenizer_config.json."""
    model = _mbart_model(folder, 25)
    transformers.MBartTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return model


def _mbart50(folder):
    _write(folder / "tokenizer_config.json", _SPECIAL | {"src_lang": None, "tgt_lang": None})
    model = _mbart_model(folder, 52)
    model.config.tokenizer_class = "MBart50Tokenizer"
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 2
    return model


def _untied(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def _mt5(folder):
    pieces = _train_pieces(folder / "spiece.model", 480, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, byte_fallback=True)
    _write(
        folder / "tokenizer_config.json",
        {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "extra_ids": 0},
    )
    return _untied(
        transformers.MT5ForConditionalGeneration(transformers.MT5Config(vocab_size=len(pieces) + 12, **_T5_1_1))
    )


def _madlad(folder):
    """<unk> starts the decoder, and <s> pads."""
    pieces = _train_pieces(folder / "spiece.model", user_defined_symbols=["\n", *MADLAD_TAGS])
    _write(
        folder / "tokenizer_config.json",
        _SPECIAL | {"pad_token": "<s>", "bos_token": None, "extra_ids": 0, "tokenizer_class": "T5Tokenizer"},
    )
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    rules = json.loads((folder / "tokenizer.json").read_bytes())
    edit_json(folder / "tokenizer.json", model=rules["model"] | {"unk_id": 0})
    config = transformers.T5Config(vocab_size=len(pieces), pad_token_id=1, eos_token_id=2, **_T5_1_1)
    return _untied(transformers.T5ForConditionalGeneration(config))


MAKERS = {"nllb": _nllb, "m2m": _m2m, "mbart": _mbart, "mbart50": _mbart50, "mt5": _mt5, "madlad": _madlad}


@cache
def published(name):
    """Its folder, which tests must not change. The weights are pickled with their tied copies, but for MADLAD's."""
    (folder := Path(_SCRATCH.name, name)).mkdir()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        randomize(model := MAKERS[name](folder)).save_pretrained(folder)
    if name in ("mt5", "madlad"):  # as transformers 4 wrote it
        fields = json.loads((folder / "config.json").read_bytes()) | {"tie_word_embeddings": False}
        _write(folder / "config.json", {key: value for key, value in fields.items() if key != "scale_decoder_outputs"})
    if name != "madlad":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=name != "mbart")
    return folder


@cache
def resaved(name):
    """The same model after save_pretrained, as a fine-tuned one is laid out."""
    folder = Path(_SCRATCH.name, f"{name}-resaved")
    transformers.AutoModelForSeq2SeqLM.from_pretrained(published(name)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(published(name)).save_pretrained(folder)
    return folder


def copy_of(name, parent, without=()):
    return Path(shutil.copytree(published(name), parent / name, ignore=shutil.ignore_patterns(*without)))


def their_inputs(name, tokenizer, lines, source, target):
    """The arguments of generate(), as each family's model card gives them."""
    if name not in CODES:
        prefix = f"<2{target}> " * (name == "madlad")
        return dict(tokenizer([prefix + line for line in lines], padding=True, return_tensors="pt"))
    tokenizer.src_lang, code = CODES[name][source], CODES[name][target]
    token = tokenizer.get_lang_id(code) if name == "m2m" else tokenizer.convert_tokens_to_ids(code)
    key = "decoder_start_token_id" if name == "mbart" else "forced_bos_token_id"
    return dict(tokenizer(lines, padding=True, return_tensors="pt")) | {key: token}


def our_options(name, source, target):
    return {} if name == "mt5" else {"source_lang": source, "target_lang": target}
