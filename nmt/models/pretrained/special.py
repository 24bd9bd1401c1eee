"""A checkpoint's special tokens and bans. Its settings for the search, such as a summary's least length, are left."""

from pathlib import Path
from typing import Any

from nmt.data.vocabulary import Vocabulary
from nmt.models.pretrained.layout import GENERATION_CONFIG, read_json, reading

_DEFAULTS = {  # pad, the decoder's start, and EOS
    "marian": (58100, 58100, 0),
    "t5": (0, 0, 1),
    "bart": (1, 2, 2),
}


def target_vocabulary(folder: Path, kind: str, config: dict[str, Any], size: int) -> Vocabulary:
    """As far as the configs tell. The tokenizer adds its unknown token, its lead, and the rows that it lacks."""
    generation = read_json(folder / GENERATION_CONFIG, is_optional=True)
    given = {key: value for one in (config, generation) for key, value in one.items() if value is not None}

    def token(key: str, value: Any) -> int:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not (isinstance(value, int) and 0 <= value < size):
            raise ValueError(f"{key} holds {value!r}, which is not one id below the vocabulary's size, {size}")
        return int(value)  # as an index, true would be a mask

    with reading(folder):
        if config.get("force_bos_token_to_be_generated"):  # the key that came before forced_bos_token_id
            given.setdefault("forced_bos_token_id", given.get("bos_token_id", 0))
        keys = ("pad_token_id", "decoder_start_token_id", "eos_token_id")
        pad, start, eos = (token(key, given.get(key, one)) for key, one in zip(keys, _DEFAULTS[kind], strict=True))
        lead = tuple(token(key, given[key]) for key in given.keys() & {"forced_bos_token_id"})
        bans = [tuple(token("bad_words_ids", one) for one in ids) for ids in given.get("bad_words_ids", ())]
        bans += [(token("suppress_tokens", one),) for one in given.get("suppress_tokens", ())]
    bans = [ids for ids in [*bans, (pad,)] if ids and ids[-1] != eos]  # every hypothesis must be able to end
    tokens, sequences = {ids[0] for ids in bans if len(ids) == 1}, {ids for ids in bans if len(ids) > 1}
    return Vocabulary(size, pad, start, eos, tuple(sorted(tokens)), tuple(sorted(sequences)), lead, bool(lead))
