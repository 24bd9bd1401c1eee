"""Writing our tokenizers as the files that transformers' AutoTokenizer reads."""

import base64
from pathlib import Path
from typing import Any

from nmt.data.tokenizers.imported import HuggingFaceTokenizer, ImportedTokenizer, MappedSentencePieceTokenizer
from nmt.data.tokenizers.tokenizer import SentencePieceTokenizer, Tokenizer, append_pieces
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface import files
from nmt.formats.huggingface.families.language_tokens import SENTENCEPIECE
from nmt.formats.huggingface.families.m2m_100 import LANGUAGES
from nmt.formats.huggingface.tokenizers import special_token
from nmt.formats.model_folder import ModelSpec
from nmt.io.files import write_bytes, write_json
from nmt.text.languages import language_code, match_language

_Fields = dict[str, Any]


def token_names(tokenizer: Tokenizer) -> list[str]:
    """A distinct name for each id. A tokenizer may store none for its special tokens, or for unused embeddings."""
    vocabulary = tokenizer.vocabulary
    usual = {0 if vocabulary.languages else vocabulary.bos: "<s>", vocabulary.pad: "<pad>", vocabulary.eos: "</s>"}
    known = usual | ({} if vocabulary.unk is None else {vocabulary.unk: "<unk>"}) | tokenizer.id_to_token()
    if isinstance(tokenizer, HuggingFaceTokenizer):  # it fills gaps with their ids
        known |= {token: "" for token in tokenizer.skipped_ids if known.get(token) == str(token)}
    return [known.get(token) or f"<unused:{token}>" for token in range(vocabulary.size)]


def write_tokenizer(folder: Path, spec: ModelSpec, model_type: str) -> list[int] | None:
    """Write the files. If they number the tokens differently, return our ids in their order."""
    source, order = spec.tokenizers.source, None
    names, vocabulary = token_names(source), source.vocabulary
    fields: _Fields = {"eos_token": names[vocabulary.eos], "pad_token": names[vocabulary.pad]}
    if isinstance(source, HuggingFaceTokenizer):
        fields |= _write_json(folder, source, names)
    elif isinstance(source, MappedSentencePieceTokenizer) and model_type != "marian":
        order, own_fields = _write_sentencepiece(folder, source, names)
        fields |= own_fields
    else:
        fields |= _write_marian(folder, spec)
    if vocabulary.languages:
        fields |= _language_fields(spec, model_type)
    fields |= {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / files.TOKENIZER_CONFIG, fields)
    return order


def _write_json(folder: Path, tokenizer: HuggingFaceTokenizer, names: list[str]) -> _Fields:
    """Undo what importing did: the reserved tokens get their names back, and a post-processor adds BOS and EOS."""
    rules, vocabulary = tokenizer.rules(), tokenizer.vocabulary
    model, reserved = rules["model"], {token: names[token] for token in tokenizer.skipped_ids if token < len(names)}
    if isinstance(model["vocab"], dict):
        model["vocab"] = {reserved.get(token, name): token for name, token in model["vocab"].items()}
        model["unk_token"] = model.get("unk_token") and model["unk_token"].removeprefix("\n")
    else:
        model["vocab"] = [[reserved.get(token, name), score] for token, (name, score) in enumerate(model["vocab"])]
    added = {
        one["id"]: one | {"content": names[one["id"]]}
        for one in rules.get("added_tokens", [])
        if one["id"] < len(names)
    }
    special = (*vocabulary.forced_bos, vocabulary.eos, vocabulary.pad, *dict(vocabulary.languages).values())
    added = {token: special_token(token, names[token]) for token in special} | added
    rules["added_tokens"] = [added[token] for token in sorted(added)]
    before, after = [names[token] for token in vocabulary.forced_bos], [names[vocabulary.eos]]
    template = [{"SpecialToken": {"id": name, "type_id": 0}} for name in (*before, *after)]
    template.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    rules["post_processor"] = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 0}}, template[-1]],
        "special_tokens": {
            names[one]: {"id": names[one], "ids": [one], "tokens": [names[one]]} for one in special[: len(before) + 1]
        },
    }
    write_json(folder / "tokenizer.json", rules)
    unk = {} if vocabulary.unk is None else {"unk_token": names[vocabulary.unk]}
    return {"tokenizer_class": "PreTrainedTokenizerFast", "extra_ids": 0, **unk}


def _write_sentencepiece(
    folder: Path, tokenizer: MappedSentencePieceTokenizer, names: list[str]
) -> tuple[list[int] | None, _Fields]:
    """These families number their special tokens from the end of the pieces, so new pieces must go before those."""
    rules, vocabulary = tokenizer.rules(), tokenizer.vocabulary
    languages, model = dict(vocabulary.languages), base64.b64decode(rules["segmenter"])
    pieces = SentencePieceTokenizer(model).id_to_token()
    count = min(languages.values()) if _is_m2m_100(vocabulary) else len(pieces) + bool(languages)
    whole = {*rules["whole"]}
    new = sorted(token for name, token in rules["ids"].items() if token >= count and name not in whole)
    order = [*range(count), *new, *sorted({*range(count, vocabulary.size)}.difference(new))]
    write_bytes(folder / (SENTENCEPIECE if languages else "spiece.model"), _with_new_pieces(tokenizer, names))
    if _is_m2m_100(vocabulary):
        write_json(folder / "vocab.json", {names[old]: token for token, old in enumerate(order[: count + len(new)])})
    added = {
        token: special_token(token, names[old]) | {"special": old in tokenizer.skipped_ids}
        for token, old in enumerate(order)
        if names[old] in whole or names[old] in languages
    }
    fields: _Fields = {"added_tokens_decoder": {token: _without_id(entry) for token, entry in added.items()}}
    if not languages:
        sentinels = sum(names[token].startswith("<extra_id_") for token in range(count, vocabulary.size))
        special = {f"{role}_token": pieces[getattr(vocabulary, role)] for role in ("pad", "eos", "unk")}
        fields |= {"tokenizer_class": "T5Tokenizer", "extra_ids": sentinels, **special}
    return order if new else None, fields


def _write_marian(folder: Path, spec: ModelSpec) -> _Fields:
    """Marian's tokenizer takes any two SentencePiece models, so it serves our own too."""
    source, target, usage = spec.tokenizers.source, spec.tokenizers.target, spec.usage
    for side, tokenizer, file in (("source", source, "vocab.json"), ("target", target, files.TARGET_VOCAB)):
        names = token_names(tokenizer)
        is_imported = isinstance(tokenizer, MappedSentencePieceTokenizer)
        write_bytes(folder / f"{side}.spm", _with_new_pieces(tokenizer, names) if is_imported else tokenizer.to_bytes())
        if side == "source" or not spec.tokenizers.joint:
            write_json(folder / file, {name: token for token, name in enumerate(names)})
    fields = {"tokenizer_class": "MarianTokenizer", "separate_vocabs": not spec.tokenizers.joint}
    fields |= {"source_lang": usage.source_lang, "target_lang": usage.target_lang}
    if not isinstance(source, ImportedTokenizer):
        return fields | {"bos_token": token_names(target)[target.vocabulary.bos]}
    rules = source.rules()
    added = {rules["ids"][name]: name for name in rules["whole"]}
    entries = {
        token: special_token(token, name) | {"special": token in source.skipped_ids} for token, name in added.items()
    }
    return fields | {"added_tokens_decoder": {token: _without_id(entry) for token, entry in entries.items()}}


def _with_new_pieces(tokenizer: Any, names: list[str]) -> bytes:
    """The SentencePiece model, with the characters that fine-tuning added. It would join a run of unknown ones."""
    rules = tokenizer.rules()
    model = base64.b64decode(rules["segmenter"])
    if not rules.get("spells_out"):
        return model
    pieces = {*SentencePieceTokenizer(model).id_to_token().values(), *rules["whole"]}
    return append_pieces(model, [name for name in names if len(name) == 1 and name not in pieces])


def _language_fields(spec: ModelSpec, model_type: str) -> _Fields:
    vocabulary, usage = spec.tokenizers.source.vocabulary, spec.usage
    names = vocabulary.language_names
    fields: _Fields = {
        key: language_code(match_language(code, names) or code)
        for key, code in (("src_lang", usage.source_lang), ("tgt_lang", usage.target_lang))
        if code
    }
    fields["additional_special_tokens"] = names
    if model_type == "mbart":
        return fields | {"tokenizer_class": "MBartTokenizer" if vocabulary.ends_with_language else "MBart50Tokenizer"}
    if not _is_m2m_100(vocabulary):
        return fields | {"tokenizer_class": "NllbTokenizer", "legacy_behaviour": vocabulary.ends_with_language}
    codes = next(key for key, listed in LANGUAGES.items() if listed.startswith(language_code(names[0])))
    return fields | {"tokenizer_class": "M2M100Tokenizer", "language_codes": codes}


def _is_m2m_100(vocabulary: Vocabulary) -> bool:
    return any(name.startswith("__") for name, _ in vocabulary.languages[:1])


def _without_id(entry: _Fields) -> _Fields:
    return {key: value for key, value in entry.items() if key != "id"}
