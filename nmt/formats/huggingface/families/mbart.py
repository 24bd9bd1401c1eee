"""mBART and mBART-50. The first ends a sentence with its language token, and the second starts with it."""

from collections.abc import Sequence

from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface.families.language_tokens import SENTENCEPIECE, LanguageTokenLoader

# In the order of their ids, which the published files do not store.
_LANGUAGES = """ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM
    ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"""
_ADDED_IN_50 = """af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX
    sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"""
_ALL_LANGUAGES = f"{_LANGUAGES} {_ADDED_IN_50}".split()


class MBartLoader(LanguageTokenLoader):
    name = "mBART"
    classes = ("MBartForConditionalGeneration", "MBartModel", "BartForConditionalGeneration")
    tokenizer_files = (("tokenizer.json",), (SENTENCEPIECE,))
    tokenizer_classes = ("MBartTokenizer", "MBart50Tokenizer")

    def language_tokens(self, spare_rows: int) -> Sequence[str]:
        return [*(_ALL_LANGUAGES if self._is_mbart_50(spare_rows - 1) else _LANGUAGES.split()), "<mask>"]

    def ends_with_language(self, vocabulary: Vocabulary) -> tuple[bool, bool]:
        is_last = not self._is_mbart_50(len(vocabulary.languages))
        return is_last, is_last

    def _is_mbart_50(self, languages: int) -> bool:
        return self.tokenizer_class == "MBart50Tokenizer" if self.tokenizer_class else languages == len(_ALL_LANGUAGES)
