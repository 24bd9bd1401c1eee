"""Matching users' language codes to a model's own."""

import pytest
from multilingual import M2M_100_CODES, NLLB_CODES
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART_CODES

from nmt.text.languages import base_language, match_language, parse_language

NLLB, M2M, MBART = tuple(NLLB_CODES), tuple(M2M_100_CODES["m2m100"]), tuple(MBART_CODES)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("zh", ["zho_Hans", "zh", "zh_CN"]),
        ("cmn", ["zho_Hans", "zh", "zh_CN"]),
        ("zh-TW", ["zho_Hant", None, None]),
        ("ZH_hant", ["zho_Hant", None, None]),
        ("ar", ["arb_Arab", "ar", "ar_AR"]),
        ("ar-Latn", [None, None, None]),
        ("kor_Hang", ["kor_Hang", "ko", "ko_KR"]),
        ("ko-KR", ["kor_Hang", "ko", "ko_KR"]),
        ("fa", ["pes_Arab", "fa", "fa_IR"]),
        ("fa-AF", ["prs_Arab", "fa", "fa_IR"]),
        ("pt-BR", ["por_Latn", "pt", "pt_XX"]),
        ("nb", ["nob_Latn", "no", None]),
        ("nn", ["nno_Latn", None, None]),
        ("iw", ["heb_Hebr", "he", "he_IL"]),
        ("fil", ["tgl_Latn", "tl", "tl_XX"]),
        ("tw", ["twi_Latn", None, None]),
        ("ak", ["aka_Latn", None, None]),
        ("sr", ["srp_Cyrl", "sr", None]),
        ("sr-Latn", [None, None, None]),
        ("ks", ["kas_Arab", None, None]),
        ("slovenian", ["slv_Latn", "sl", "sl_SI"]),
    ],
)
def test_codes_of_each_standard(typed, expected):
    assert [match_language(typed, known) for known in (NLLB, M2M, MBART)] == expected


@pytest.mark.parametrize("known", [NLLB, M2M, MBART])
def test_every_code_finds_itself_and_nllb_has_nearly_all(known):
    assert [match_language(code.lower().replace("_", "-"), known) for code in known] == list(known)
    assert {code for code in known if not match_language(code, NLLB)} <= {"br", "fy"}


def test_names_read_back():
    for language in map(parse_language, [*NLLB, "pt-BR", "de-CH", "zh-Hant"]):
        assert parse_language(language.full_name) == language
    assert [base_language(one) for one in ("deu_Latn", "en_XX", "pt-BR", "enm", None)] == [
        "de",
        "en",
        "pt",
        "enm",
        None,
    ]
