"""Converting a checkpoint's tokenizer files to our tokenizers.

They give the same ids as transformers, except that text such as "</s>" never becomes BOS, EOS, padding or a
language token.
"""

import base64
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from nmt.data.tokenizers.imported import HuggingFaceTokenizer, ImportedTokenizer, MappedSentencePieceTokenizer
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface.files import ADDED_TOKENS, TOKENIZER_CONFIG, blame, read_json

_SPECIAL_TOKENS = ("<s>", "</s>", "<pad>", "<unk>")
_LANGUAGE_TOKEN = re.compile(r"[a-z]{2,3}_[A-Z]\w+|__[a-z]{2,3}([-_]\w+)?__", re.ASCII)
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)  # of an added token
AddedTokens = list[dict[str, Any]]  # as in tokenizer.json; they are matched before the text is tokenized


def read_vocab(path: Path) -> dict[str, int]:
    with blame(path):
        for token, token_id in (ids := read_json(path)).items():
            if not (isinstance(token_id, int) and token_id >= 0):
                raise ValueError(f"the id of {token!r} is {token_id!r}, not a whole number")
        return ids


def read_pieces(path: Path) -> list[str]:
    with blame(path):
        (model := SentencePieceProcessor()).load_from_serialized_proto(path.read_bytes())
        return list(model.id_to_piece(list(range(len(model)))))


def special_token(token_id: int, text: str) -> dict[str, Any]:
    return _FLAGS | {"id": token_id, "content": text, "special": True}


def read_added_tokens(folder: Path, tokenizer_config: dict[str, Any]) -> AddedTokens:
    listed = {i: {"content": text} for text, i in read_json(folder / ADDED_TOKENS, is_optional=True).items()}
    with blame(folder / TOKENIZER_CONFIG):
        for token_id, entry in tokenizer_config.get("added_tokens_decoder", {}).items():
            if int(token_id) < 0 or not isinstance(entry["content"], str):
                raise ValueError(f"the added token {token_id} needs an id from 0 up, and text as its content")
            listed[int(token_id)] = entry
    return [_FLAGS | entry | {"id": token_id} for token_id, entry in sorted(listed.items())]


def unique_by_id(added: AddedTokens) -> AddedTokens:
    return list({entry["id"]: entry for entry in added}.values())


def from_sentencepiece(
    path: Path,
    ids: dict[str, int],
    added: AddedTokens,
    vocabulary: Vocabulary,
    *,
    has_tags: bool = False,
    has_languages: bool = False,
) -> MappedSentencePieceTokenizer:
    ids = ids | {entry["content"]: entry["id"] for entry in added}
    if "<unk>" not in ids:
        raise ValueError("the vocabulary has no <unk>")
    vocabulary = _with_languages(vocabulary, ids) if has_languages else vocabulary
    reserved, (vocabulary, silent) = _reserved_ids(ids, added, vocabulary), _finalize(vocabulary, ids, added)
    with blame(path):
        rules = {
            "segmenter": base64.b64encode(path.read_bytes()).decode(),
            "ids": {piece: i for piece, i in ids.items() if i not in reserved},
            "whole": [entry["content"] for entry in added if entry["id"] not in reserved],
            "has_tags": has_tags,
        }
        return MappedSentencePieceTokenizer(vocabulary, silent, rules)


def bpe_as_json(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """Build the tokenizer.json that is equivalent to vocab.json and merges.txt."""
    ids = read_vocab(folder / "vocab.json")
    with blame(path := folder / "merges.txt"):
        lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
        if not (merges := [line for line in lines if line and not line.startswith("#version")]):
            raise ValueError("it is empty")
    add_space = bool(tokenizer_config.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": add_space, "trim_offsets": True}
    masks = [special_token(ids["<mask>"], "<mask>")] if "<mask>" in ids else []
    return {
        "added_tokens": unique_by_id(masks + read_added_tokens(folder, tokenizer_config)),
        "pre_tokenizer": byte_level,
        "post_processor": {"cls": ["<s>", ids["<s>"]]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }


def from_json(
    rules: dict[str, Any], target: Vocabulary, has_languages: bool = False
) -> tuple[ImportedTokenizer, ImportedTokenizer]:
    """Return the source and target tokenizers, which differ at most in their forced BOS."""
    model, added = rules["model"], rules.get("added_tokens", [])
    is_unigram = isinstance(model["vocab"], list)
    ids = {token: i for i, (token, _) in enumerate(model["vocab"])} if is_unigram else dict(model["vocab"])
    ids |= {entry["content"]: entry["id"] for entry in added}
    target = _with_languages(target, ids) if has_languages else target
    bos = _leading_token(rules.get("post_processor") or {}, ids)
    _hide_tokens(rules, _reserved_ids(ids, added, target), ids)
    rules |= dict.fromkeys(("truncation", "padding", "post_processor"))
    if not is_unigram:
        model["dropout"] = None
    elif (metaspace := rules.get("pre_tokenizer") or {}).get("type") == "Metaspace" and _marks_first_word(metaspace):
        # Without the split, a leading or trailing space is a token. After it, every word is a first one.
        steps = [
            {"type": "WhitespaceSplit"},
            metaspace | {"prepend_scheme": "always"} if "prepend_scheme" in metaspace else metaspace,
        ]
        rules["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    target = replace(target, forced_bos=target.forced_bos or bos)
    target_side = HuggingFaceTokenizer(*_finalize(target, ids, added), rules)
    if target_side.vocabulary.forced_bos == bos:
        return target_side, target_side
    return HuggingFaceTokenizer(*_finalize(replace(target, forced_bos=bos), ids, added), rules), target_side


def _marks_first_word(metaspace: dict[str, Any]) -> bool:
    return metaspace.get("prepend_scheme") != "never" and metaspace.get("add_prefix_space") is not False


def _with_languages(vocabulary: Vocabulary, ids: dict[str, int]) -> Vocabulary:
    names = sorted(filter(_LANGUAGE_TOKEN.fullmatch, ids), key=ids.__getitem__)
    return replace(vocabulary, languages=tuple((name, ids[name]) for name in names if ids[name] < vocabulary.size))


def _reserved_ids(ids: dict[str, int], added: AddedTokens, vocabulary: Vocabulary) -> set[int]:
    """The ids that text must never encode to. An added token may have no embedding, like <mask> in bart-large-cnn."""
    out_of_range = {entry["id"] for entry in added if entry["id"] >= vocabulary.size}
    if max(set(ids.values()) - out_of_range) >= vocabulary.size:
        raise ValueError(f"the tokenizer has more tokens than the model's {vocabulary.size} embeddings")
    special = {ids[token] for token in _SPECIAL_TOKENS if token in ids}
    special |= {token for _, token in vocabulary.languages}
    return {vocabulary.pad, vocabulary.bos, vocabulary.eos} | out_of_range | special


def _finalize(vocabulary: Vocabulary, ids: dict[str, int], added: AddedTokens) -> tuple[Vocabulary, set[int]]:
    """Suppress the ids that have no token. Also returns the ids that decode to nothing."""
    unused = set(range(vocabulary.size)) - {*ids.values(), vocabulary.eos}
    suppressed = tuple(sorted({*vocabulary.suppressed_tokens, *unused} - {*vocabulary.forced_bos}))
    silent = {*unused, *_reserved_ids(ids, added, vocabulary), *(entry["id"] for entry in added if entry["special"])}
    return replace(vocabulary, suppressed_tokens=suppressed, unk=ids.get("<unk>")), silent | {*vocabulary.forced_bos}


def _leading_token(processor: dict[str, Any], ids: dict[str, int]) -> tuple[int, ...]:
    """The token that a post-processor puts before the text, if any."""
    if "processors" in processor:
        return next(filter(None, (_leading_token(child, ids) for child in processor["processors"])), ())
    if "cls" in processor:
        return (processor["cls"][1],)
    first = processor.get("single", [{}])[0].get("SpecialToken")
    return (ids[first["id"]],) if first else ()


def _hide_tokens(rules: dict[str, Any], reserved: set[int], ids: dict[str, int]) -> None:
    """Prefix the reserved tokens with a newline, which no input contains. Deleting them would shift later ids."""
    model, names = rules["model"], {token: f"\n{token}" for token, i in ids.items() if i in reserved}
    for entry in rules.get("added_tokens", []):
        if entry["content"] in names:
            entry |= {"content": names[entry["content"]], "normalized": False}
    vocab = model["vocab"]
    for token, name in names.items():
        if isinstance(vocab, dict) and token in vocab:
            vocab[name] = vocab.pop(token)
        elif isinstance(vocab, list) and ids[token] < len(vocab):
            vocab[ids[token]][0] = name
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
