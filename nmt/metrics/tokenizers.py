"""Choosing one of sacrebleu's tokenizers by the text's script."""

import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import regex
from sacrebleu.metrics import BLEU

from nmt.errors import UserError, unknown

_HAN, _KANA, _HANGUL = r"\p{Han}\p{Bopomofo}", r"\p{Hiragana}\p{Katakana}", r"\p{Hangul}"
# Complex_Context is Unicode's class for Thai, Lao, Khmer, Burmese and related scripts.
_OTHER_UNSPACED = r"\p{Line_Break=Complex_Context}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}\p{Buginese}\p{Tangut}"
_SCRIPTS = {"zh": _HAN, "ja-mecab": _KANA, "ko-mecab": _HANGUL, "char": _OTHER_UNSPACED}
_SPACED_WORD = regex.compile(rf"[[\w]--[{''.join(_SCRIPTS.values())}]]+", regex.V1)
_ETHIOPIC_WORD_SPACE = regex.compile(r"\w፡(?=\w)")
_UNSPACED_WORD = regex.compile(rf"[{_HAN}{_KANA}]{{1,3}}|[{_OTHER_UNSPACED}]{{1,8}}")  # few words are longer


def choose_tokenizer(references: Sequence[str]) -> str:
    """Return the name of BLEU's tokenizer. A few foreign names or quotations do not change the choice."""
    text = nfc("\n".join(references))
    counts = {name: sum(map(len, regex.findall(f"[{letters}]+", text))) for name, letters in _SCRIPTS.items()}
    characters, words = sum(counts.values()), len(_SPACED_WORD.findall(text))
    if 3 * characters <= words:
        return "intl" if 3 * len(_ETHIOPIC_WORD_SPACE.findall(text)) > words else "13a"
    # Japanese and Korean have Chinese characters too, so those decide only when they are alone.
    names = [name for name, count in counts.items() if name != "zh" and 10 * count > characters] or ["zh"]
    if len(names) == 1:
        with suppress(UserError):  # MeCab may not be installed
            load_tokenizer(names[0])
            return names[0]
    return "char"


def is_unsegmented(lines: Sequence[str]) -> bool:
    """Whether the lines are in a script without spaces, and have not been segmented into words."""
    text = nfc("\n".join(lines))
    return len(_UNSPACED_WORD.findall(text)) > 1.5 * len(text.split())


@cache
def load_tokenizer(name: str) -> Callable[[str], str]:
    if name not in BLEU.TOKENIZERS:
        raise unknown("tokenizer for BLEU", name, BLEU.TOKENIZERS)
    try:
        return BLEU(tokenize=name).tokenizer
    except (RuntimeError, ImportError, OSError) as error:  # some tokenizers need a package or a download
        raise UserError(f"sacrebleu cannot load {name}: {' '.join(str(error).split())}") from None


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
