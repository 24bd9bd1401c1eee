"""M2M-100, and NLLB, which differs only in its tokenizer. Both have fairseq's sinusoidal positions."""

from collections.abc import Sequence
from typing import Any

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface.families.language_tokens import SENTENCEPIECE, LanguageTokenLoader
from nmt.formats.huggingface.files import SPECIAL_TOKENS_MAP, read_json

# By the language_codes of M2M-100's tokenizer, and in the order of their ids.
LANGUAGES = {
    "m2m100": """af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr
        ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps
        pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu""",
    "wmt21": "en ha is ja cs ru zh de",
}
_DEFAULTS = {"activation_function": "relu", "scale_embedding": True, "attention_dropout": 0.1}


class M2M100Loader(LanguageTokenLoader):
    name = "M2M-100, NLLB"
    classes = ("M2M100ForConditionalGeneration", "M2M100Model")
    tokenizer_files = (("tokenizer.json",), ("vocab.json", SENTENCEPIECE), (SENTENCEPIECE,))
    tokenizer_classes = ("M2M100Tokenizer", "NllbTokenizer")
    foreign_tokenizers = ("tokenization_small100.py",)  # SMALL-100 puts the target's language token in the source
    has_output_bias = False

    @classmethod
    def with_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return _DEFAULTS | fields

    @classmethod
    def model_options(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("pad_token_id", 1) != 1:
            raise ValueError("pad_token_id must be 1, since the positions count from it")
        return cls.layer_options(fields) | {"positions": "fairseq_sinusoid"}

    def language_tokens(self, spare_rows: int) -> Sequence[str]:
        if "vocab.json" in self.tokenizer_names:
            return [f"__{code}__" for code in LANGUAGES[self.tokenizer_config.get("language_codes", "m2m100")].split()]
        configs = self.tokenizer_config, read_json(self.tokenizer_folder / SPECIAL_TOKENS_MAP, is_optional=True)
        lists = (config.get(f"{kind}_special_tokens") for config in configs for kind in ("additional", "extra"))
        return [*(one if isinstance(one, str) else one["content"] for one in next(filter(None, lists), ())), "<mask>"]

    def ends_with_language(self, vocabulary: Vocabulary) -> tuple[bool, bool]:
        return bool(self.tokenizer_config.get("legacy_behaviour")), False
