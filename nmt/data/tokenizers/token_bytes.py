"""The text that each token adds when it is decoded, for any kind of tokenizer."""

import re
from functools import lru_cache

from nmt.data.tokenizers.tokenizer import Tokenizer

TokenBytes = tuple[bytes, ...]  # the UTF-8 that each token adds to a text

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100.
_UNPRINTABLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
_FROM_BYTE_LEVEL = dict(enumerate(_UNPRINTABLE, 256))


@lru_cache(maxsize=4)
def token_bytes(tokenizer: Tokenizer, subwords: str | None) -> TokenBytes:
    """Decode each token between two copies of one that joins its neighbors, since decoding strips a text's ends."""
    tokens, names = range(tokenizer.vocabulary.size), tokenizer.id_to_token()
    doubled = enumerate(tokenizer.decode([[token, token] for token in tokens]))
    anchor = min(doubled, key=lambda pair: (not pair[1].isalpha(), not pair[1].replace(" ", "").isalpha()))[0]
    alone, twice, *texts = tokenizer.decode([[anchor], [anchor] * 2, *([anchor, token, anchor] for token in tokens)])
    skipped = len(twice) - len(alone)  # with a space, if the tokenizer puts one after every token
    added = [text[skipped : -len(alone)] for text in texts]
    if subwords:  # such a tokenizer leaves the markers in
        added = [text.removesuffix("@@ ") if subwords == "bpe" else text[:-1].replace("▁", " ") for text in added]
    encoded = [
        _raw_bytes(names[token]) if "\ufffd" in text or _BYTE_TOKEN.fullmatch(text) else text.encode()
        for token, text in enumerate(added)
    ]
    encoded[tokenizer.vocabulary.eos] = b" "
    return tuple(encoded)


def _raw_bytes(name: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.translate(_FROM_BYTE_LEVEL).encode("latin-1", "ignore")
