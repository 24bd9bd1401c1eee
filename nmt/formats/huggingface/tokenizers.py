"""A checkpoint's tokenizer files as our tokenizers.

They give transformers' ids, except that text never becomes a token that marks a sentence's start, end or padding.
"""

import base64
from dataclasses import replace
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from nmt.data.tokenizers.imported import HuggingFaceTokenizer, MappedSentencePieceTokenizer
from nmt.data.tokenizers.tokenizer import Tokenizers
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface.files import (
    ADDED_TOKENS,
    TARGET_VOCAB,
    TOKENIZER_CONFIG,
    read_json,
    reading,
    tokenizer_files,
)

_MARKS = ("<s>", "</s>", "<pad>", "<unk>")
_USUAL_SENTINELS = 100  # of T5
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)  # of an added token
Added = list[dict[str, Any]]  # tokens that are matched before the text is cut, as tokenizer.json lists them


def read_tokenizers(folder: Path, kind: str, source_size: int, target: Vocabulary) -> Tokenizers:
    first, *others = names = tokenizer_files(folder, kind)
    settings = read_json(folder / TOKENIZER_CONFIG, is_optional=True)
    with reading(folder / first if not others else folder):
        if kind == "marian":
            return _marian(folder, settings, source_size, target)
        if first == "spiece.model":
            return _t5_pieces(folder, settings, target)
        rules = _byte_pairs(folder, settings) if "merges.txt" in names else read_json(folder / first)
        return _pipeline(rules, target)


def _read_ids(path: Path) -> dict[str, int]:
    with reading(path):
        for piece, token in (ids := read_json(path)).items():
            if not (isinstance(token, int) and token >= 0):
                raise ValueError(f"the id of {piece!r} is {token!r}, not a whole number")
        return ids


def _added_tokens(folder: Path, settings: dict[str, Any]) -> Added:
    listed = {token: {"content": text} for text, token in read_json(folder / ADDED_TOKENS, is_optional=True).items()}
    with reading(folder / TOKENIZER_CONFIG):
        for token, one in settings.get("added_tokens_decoder", {}).items():
            if int(token) < 0 or not isinstance(one["content"], str):
                raise ValueError(f"the added token {token} needs an id from 0 up, and text as its content")
            listed[int(token)] = one
    return [_FLAGS | one | {"id": token} for token, one in sorted(listed.items())]


def _reserved(ids: dict[str, int], added: Added, vocabulary: Vocabulary) -> set[int]:
    """The ids that no text may become. An added token may lack a row, as <mask> does in BART's summarisers."""
    rowless = {one["id"] for one in added if one["id"] >= vocabulary.size}
    if max(set(ids.values()) - rowless) >= vocabulary.size:
        raise ValueError(f"the tokenizer has more pieces than the model's {vocabulary.size} embeddings")
    return {vocabulary.pad, vocabulary.bos, vocabulary.eos, *rowless, *(ids[mark] for mark in _MARKS if mark in ids)}


def _completed(vocabulary: Vocabulary, ids: dict[str, int], added: Added) -> tuple[Vocabulary, set[int]]:
    """With a ban on the rows that have no piece; and the ids that decode to nothing."""
    pieceless = set(range(vocabulary.size)) - {*ids.values(), vocabulary.eos}
    banned = tuple(sorted({*vocabulary.suppressed_tokens, *pieceless} - {*vocabulary.forced_bos}))
    silent = {*pieceless, *_reserved(ids, added, vocabulary), *(one["id"] for one in added if one["special"])}
    return replace(vocabulary, suppressed_tokens=banned, unk=ids.get("<unk>")), silent | {*vocabulary.forced_bos}


def _table(
    segmenter: Path, ids: dict[str, int], added: Added, words: Vocabulary, has_tags: bool
) -> MappedSentencePieceTokenizer:
    ids = ids | {one["content"]: one["id"] for one in added}
    if "<unk>" not in ids:
        raise ValueError("the vocabulary has no <unk>")
    reserved, (words, silent) = _reserved(ids, added, words), _completed(words, ids, added)
    with reading(segmenter):
        rules = {
            "segmenter": base64.b64encode(segmenter.read_bytes()).decode(),
            "ids": {piece: token for piece, token in ids.items() if token not in reserved},
            "whole": [one["content"] for one in added if one["id"] not in reserved],
            "has_tags": has_tags,
        }
        return MappedSentencePieceTokenizer(words, silent, rules)


def _marian(folder: Path, settings: dict[str, Any], source_size: int, target: Vocabulary) -> Tokenizers:
    source_ids, added = _read_ids(folder / "vocab.json"), _added_tokens(folder, settings)
    is_separate = bool(settings.get("separate_vocabs"))
    target_ids = _read_ids(folder / TARGET_VOCAB) if is_separate else source_ids
    eos = source_ids["</s>"]
    source = Vocabulary(source_size, source_ids.get("<pad>", eos), eos, eos)
    return Tokenizers(
        _table(folder / "source.spm", source_ids, added, source, has_tags=True),
        _table(folder / "target.spm", target_ids, [] if is_separate else added, target, has_tags=True),
        share_ids=source_ids == target_ids and source_size == target.size,
    )


def _t5_pieces(folder: Path, settings: dict[str, Any], target: Vocabulary) -> Tokenizers:
    path, pieces = folder / "spiece.model", SentencePieceProcessor()
    pieces.load_from_serialized_proto(path.read_bytes())
    ids = {piece: token for token, piece in enumerate(pieces.id_to_piece(list(range(len(pieces)))))}
    with reading(folder / TOKENIZER_CONFIG):
        if (count := settings.get("extra_ids", _USUAL_SENTINELS)) > target.size + _USUAL_SENTINELS:
            raise ValueError(f"extra_ids is {count}, and the model has only {target.size} embeddings")
        names = [name for index in range(count) if (name := f"<extra_id_{index}>") not in ids]
    sentinels = [{"id": token, "content": name, "special": True} for token, name in enumerate(names[::-1], len(ids))]
    added = list({one["id"]: one for one in _added_tokens(folder, settings) + sentinels}.values())
    writer = _table(path, ids, added, target, has_tags=False)
    if not target.forced_bos:
        return Tokenizers(writer, writer)
    return Tokenizers(_table(path, ids, added, replace(target, forced_bos=()), has_tags=False), writer, share_ids=True)


def _byte_pairs(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The tokenizer.json that vocab.json and merges.txt stand for."""
    ids = _read_ids(folder / "vocab.json")
    with reading(path := folder / "merges.txt"):
        lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
        if not (merges := [line for line in lines if line and not line.startswith("#version")]):
            raise ValueError("it is empty")
    level = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space")), "trim_offsets": True}
    masks = [_FLAGS | {"content": "<mask>", "id": ids["<mask>"], "special": True}] if "<mask>" in ids else []
    return {
        "added_tokens": list({one["id"]: one for one in masks + _added_tokens(folder, settings)}.values()),
        "pre_tokenizer": level,
        "post_processor": {"cls": ["<s>", ids["<s>"]]},
        "decoder": level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }


def _pipeline(rules: dict[str, Any], target: Vocabulary) -> Tokenizers:
    model, added = rules["model"], rules.get("added_tokens", [])
    is_unigram = isinstance(model["vocab"], list)
    ids = {piece: token for token, (piece, _) in enumerate(model["vocab"])} if is_unigram else dict(model["vocab"])
    ids |= {one["content"]: one["id"] for one in added}
    lead = _lead(rules.get("post_processor") or {}, ids)
    _hide(rules, _reserved(ids, added, target), ids)
    rules |= dict.fromkeys(("truncation", "padding", "post_processor"))
    if not is_unigram:
        model["dropout"] = None
    elif (rules.get("pre_tokenizer") or {}).get("type") == "Metaspace":  # else a space at either end is a token
        steps = [{"type": "WhitespaceSplit"}, rules["pre_tokenizer"]]
        rules["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    writer = HuggingFaceTokenizer(*_completed(replace(target, forced_bos=target.forced_bos or lead), ids, added), rules)
    if writer.vocabulary.forced_bos == lead:
        return Tokenizers(writer, writer)
    reader = HuggingFaceTokenizer(*_completed(replace(target, forced_bos=lead), ids, added), rules)
    return Tokenizers(reader, writer, share_ids=True)


def _lead(processor: dict[str, Any], ids: dict[str, int]) -> tuple[int, ...]:
    """The token that a post-processor puts before the text."""
    if "processors" in processor:
        return next(filter(None, (_lead(one, ids) for one in processor["processors"])), ())
    if "cls" in processor:
        return (processor["cls"][1],)
    first = processor.get("single", [{}])[0].get("SpecialToken")
    return (ids[first["id"]],) if first else ()


def _hide(rules: dict[str, Any], reserved: set[int], ids: dict[str, int]) -> None:
    """Spell these tokens with LF, which no line holds. Taking them out would move the ids after them."""
    model, names = rules["model"], {piece: f"\n{piece}" for piece, token in ids.items() if token in reserved}
    for one in rules.get("added_tokens", []):
        if one["content"] in names:
            one |= {"content": names[one["content"]], "normalized": False}
    pieces = model["vocab"]
    for piece, name in names.items():
        if isinstance(pieces, dict) and piece in pieces:
            pieces[name] = pieces.pop(piece)
        elif isinstance(pieces, list) and ids[piece] < len(pieces):
            pieces[ids[piece]][0] = name
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
