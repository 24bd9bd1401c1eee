"""What mBART, M2M-100 and NLLB share: BART's layers with pre-norm, and a token that names each sentence's language."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from nmt.data.tokenizers.imported import ImportedTokenizer
from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers
from nmt.data.tokenizers.vocabulary import Vocabulary
from nmt.formats.huggingface import files, tokenizers
from nmt.formats.huggingface.families.bart import BartLoader
from nmt.formats.usage import Usage
from nmt.text.languages import base_language, language_code, match_language

SENTENCEPIECE = "sentencepiece.bpe.model"


class LanguageTokenLoader(BartLoader):
    tokenizer_classes: ClassVar[tuple[str, ...]]  # other tokenizers put other tokens around a sentence
    post_norm = False

    @abstractmethod
    def language_tokens(self, spare_rows: int) -> Sequence[str]:
        """The tokens after SentencePiece's pieces, given how many rows the embeddings have for them."""

    @abstractmethod
    def ends_with_language(self, vocabulary: Vocabulary) -> tuple[bool, bool]:
        """Whether the token comes after EOS, and not before the text, in the source and in the target."""

    @property
    def tokenizer_class(self) -> str:
        name = self.tokenizer_config.get("tokenizer_class") or self.config.get("tokenizer_class") or ""
        return str(name).removesuffix("Fast")

    def read_tokenizers(self, source_size: int, target: Vocabulary) -> Tokenizers:
        if self.tokenizer_class not in ("", *self.tokenizer_classes):
            raise ValueError(f"its {self.tokenizer_class} is none of {', '.join(self.tokenizer_classes)}")
        tokenizer = self._read_tokenizer(replace(target, bos=target.eos, forced_bos=(), search_forces_bos=False))
        if not (languages := dict(tokenizer.vocabulary.languages)):
            raise ValueError("it lists no language tokens")
        default = (languages[match_language("en", tuple(languages)) or min(languages)],)  # as in transformers
        source, other = (
            replace(tokenizer.vocabulary, forced_bos=default, search_forces_bos=not is_last, ends_with_language=is_last)
            for is_last in self.ends_with_language(tokenizer.vocabulary)
        )
        first = tokenizer.with_vocabulary(source)
        return Tokenizers(first, first) if source == other else Tokenizers(first, first.with_vocabulary(other), True)

    def _read_tokenizer(self, vocabulary: Vocabulary) -> ImportedTokenizer:
        folder = self.tokenizer_folder
        if "tokenizer.json" in self.tokenizer_names:
            rules = files.read_json(folder / "tokenizer.json") | {"post_processor": None}
            return tokenizers.from_json(rules, vocabulary, has_languages=True)[1]
        if "vocab.json" in self.tokenizer_names:
            pieces = tokenizers.read_vocab(folder / "vocab.json")
        else:  # fairseq puts its own special tokens in place of SentencePiece's three
            listed = ["<s>", "<pad>", "</s>", "<unk>", *tokenizers.read_pieces(folder / SENTENCEPIECE)[3:]]
            pieces = {piece: index for index, piece in enumerate(listed)}
        added = tokenizers.read_added_tokens(folder, self.tokenizer_config)
        names = enumerate(self.language_tokens(vocabulary.size - len(pieces)), len(pieces))
        taken = {entry[key] for entry in added for key in ("id", "content")}
        added += [tokenizers.special_token(*pair) for pair in names if taken.isdisjoint(pair)]
        return tokenizers.from_sentencepiece(folder / SENTENCEPIECE, pieces, added, vocabulary, has_languages=True)

    def usage(self, source: Tokenizer) -> Usage:
        """A model for one pair of languages names them in its configs. Alone, English is only transformers' default."""
        generation = self.target_vocabulary(source.vocabulary.size)
        names = {token: name for name, token in source.vocabulary.languages}
        forced = next((names[token] for token in generation.decoder_prompt() if token in names), None)
        codes = self.tokenizer_config.get("src_lang"), forced or self.tokenizer_config.get("tgt_lang")
        found = (match_language(code, tuple(names.values())) if isinstance(code, str) else None for code in codes)
        source_lang, target_lang = (name and language_code(name) for name in found)
        source_lang = source_lang if target_lang or base_language(source_lang) != "en" else None
        return replace(super().usage(source), source_lang=source_lang, target_lang=target_lang)
