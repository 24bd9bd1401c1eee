"""Tiny checkpoints with random weights and real tokenizers, as transformers saves them. Each is made once."""

import io
import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import transformers
from helpers import PAIRS
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import ByteLevelBPETokenizer

from nmt import UserError
from nmt.formats.resolve import find_model

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

ENGLISH, GERMAN = ([pair[side] for pair in PAIRS[:400]] + ["<x/> s"] for side in (0, 1))
POSITIONS = 96  # of BART
_SCRATCH = TemporaryDirectory()
T5 = {"d_model": 16, "d_ff": 24, "num_heads": 2, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 0}
POST_NORM = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
POST_NORM |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "forced_eos_token_id": None}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def _train_pieces(path, lines, **ids):
    model = io.BytesIO()
    options = {"vocab_size": 90, "character_coverage": 1.0, "minloglevel": 2, "num_threads": 1, "bos_id": -1}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options, **ids)
    path.write_bytes(model.getvalue())
    pieces = SentencePieceProcessor(model_proto=model.getvalue())
    return pieces.id_to_piece(list(range(len(pieces))))


def _t5(folder, **options):
    """It has tokenizer.json, and more rows than pieces."""
    _train_pieces(folder / "spiece.model", ENGLISH + GERMAN, pad_id=0, eos_id=1, unk_id=2)
    transformers.T5Tokenizer.from_pretrained(folder).save_pretrained(folder)
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=200, **T5 | options))


def _flan(folder):
    options = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_heads": 3, "d_kv": 4}
    options |= {"num_decoder_layers": 1, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    model = _t5(folder, **options)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def _bart(folder, forced_bos=0, **options):
    pairs = ByteLevelBPETokenizer()
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pairs.train_from_iterator(ENGLISH + GERMAN, vocab_size=420, special_tokens=special_tokens, show_progress=False)
    pairs.save_model(str(folder))
    transformers.BartTokenizer.from_pretrained(folder).save_pretrained(folder)
    config = transformers.BartConfig(vocab_size=420, max_position_embeddings=POSITIONS, **POST_NORM | options)
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.forced_bos_token_id = forced_bos
    return model


def _marian(folder, separate_vocabs=False, **options):
    """As in OPUS-MT, ids are not SentencePiece's, and the last is the pad, which also starts the decoder."""
    english, german = _train_pieces(folder / "source.spm", ENGLISH), _train_pieces(folder / "target.spm", GERMAN)
    source = {*english, ">>de<<", *([] if separate_vocabs else german)}
    sizes, files = [], []
    for name, pieces in {"vocab.json": source, "target_vocab.json": {*german} if separate_vocabs else source}.items():
        ordered = ["</s>", "<unk>", *sorted(pieces - {"</s>", "<unk>"}, reverse=True), "<pad>"]
        (folder / name).write_text(json.dumps({piece: token for token, piece in enumerate(ordered)}))
        sizes.append(len(ordered))
        files.append(str(folder / name))
    spm = (str(folder / "source.spm"), str(folder / "target.spm"))
    transformers.MarianTokenizer(*spm, *files, separate_vocabs=separate_vocabs).save_pretrained(folder)
    pad = sizes[1] - 1
    options |= {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    options |= {"vocab_size": sizes[0], "decoder_vocab_size": sizes[1], "activation_function": "swish"}
    model = transformers.MarianMTModel(transformers.MarianConfig(scale_embedding=True, **POST_NORM | options))
    model.generation_config.bad_words_ids = [[pad]]
    return model


MAKERS = {
    "t5": _t5,
    "flan": _flan,
    "bart": _bart,
    "bart-untied": lambda folder: _bart(folder, None, tie_word_embeddings=False, scale_embedding=True),
    "marian": _marian,
    "marian-unshared": lambda folder: _marian(folder, share_encoder_decoder_embeddings=False),
    "marian-separate": lambda folder: _marian(folder, True, share_encoder_decoder_embeddings=False),
}


@torch.no_grad()
def randomize(model):
    for key, weight in model.named_parameters():
        if weight.requires_grad:  # large enough that every weight shows in the output
            weight.normal_(float("norm.weight" in key or "layernorm_embedding.weight" in key), 0.4)
            weight.mul_(0.2 if key.endswith(".bias") else 1)  # else the biases drown the source
    model.lm_head.weight[model.config.eos_token_id] *= 2  # so that some outputs end by themselves
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.5)[0, model.config.eos_token_id] = 2
    return model


@cache
def checkpoint(name):
    """Its folder, which tests must not change."""
    (folder := Path(_SCRATCH.name, name)).mkdir()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        randomize(MAKERS[name](folder)).save_pretrained(folder)
    return folder


@torch.no_grad()
def save_adapter(base, folder, **options):
    """Returns PEFT's model, unmerged, with random values in all that it would train."""
    import peft  # late, since it takes a second

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base) if isinstance(base, Path) else base
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, lora_alpha=6, **options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=0.2)
    model.save_pretrained(folder)
    return model


def t5_small():
    try:
        return find_model("google-t5/t5-small")
    except UserError as error:
        pytest.skip(str(error))


def copy_of(name, parent, without=()):
    return Path(shutil.copytree(checkpoint(name), parent / name, ignore=shutil.ignore_patterns(*without)))
