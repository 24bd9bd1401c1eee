"""Marian (OPUS-MT): BART's layers with sinusoidal positions, and a SentencePiece model for each side."""

import re
from typing import Any, ClassVar

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface.families.bart import BartLoader
from nmt.formats.huggingface.files import TARGET_VOCAB
from nmt.formats.huggingface.tokenizers import from_sentencepiece, read_added_tokens, read_vocab
from nmt.formats.usage import Usage


class MarianLoader(BartLoader):
    name = "Marian"
    classes: ClassVar[tuple[str, ...]] = ("MarianMTModel", "MarianModel")
    tokenizer_files = (("source.spm", "target.spm", "vocab.json"),)
    special_ids = (58100, 58100, 0)

    @classmethod
    def model_options(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return cls.layer_options(fields)

    def read_tokenizers(self, source_size: int, target: Vocabulary) -> Tokenizers:
        folder, is_separate = self.tokenizer_folder, bool(self.tokenizer_config.get("separate_vocabs"))
        source_ids, added = read_vocab(folder / "vocab.json"), read_added_tokens(folder, self.tokenizer_config)
        target_ids = read_vocab(folder / TARGET_VOCAB) if is_separate else source_ids
        eos = source_ids["</s>"]
        source = Vocabulary(source_size, source_ids.get("<pad>", eos), eos, eos)
        return Tokenizers(
            from_sentencepiece(folder / "source.spm", source_ids, added, source, has_tags=True),
            from_sentencepiece(folder / "target.spm", target_ids, [] if is_separate else added, target, has_tags=True),
            share_ids=source_ids == target_ids and source_size == target.size,
        )

    def usage(self, source: Tokenizer) -> Usage:
        """A target language tag such as >>de<< is required only if the vocabulary has several."""
        source_lang, target_lang = (
            code if isinstance(code, str) and re.fullmatch("(?!mul)[a-z]{2,3}", code) else None
            for code in map(self.tokenizer_config.get, ("source_lang", "target_lang"))
        )
        tags = tuple(sorted(f"{token} " for token in source.id_to_token().values() if re.fullmatch(">>.+<<", token)))
        if len(tags) > 1:
            return Usage(source_lang=source_lang, tags=tags)
        return Usage(source_lang=source_lang, target_lang=target_lang, tags=("", *tags) if tags else ())
