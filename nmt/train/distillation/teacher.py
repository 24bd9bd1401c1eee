"""The teacher of a run, and how it is asked to translate a corpus."""

from functools import cached_property
from typing import Any

from nmt.data.config import NO_TOKENIZER, CorpusConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.errors import UserError
from nmt.formats.stored_model import find_models
from nmt.io.tensors import tensors_checksum
from nmt.options import path_list
from nmt.text.tags import BRACKETED_TAG
from nmt.train.config import TrainConfig


class Teacher:
    def __init__(self, config: TrainConfig) -> None:
        self.members = find_models(path_list(config.teacher), average=False, allow_code=config.allow_code)
        self.spec = EnsembleSpec([member.spec for member in self.members])
        if self.spec.tokenizers.are_segmented != (config.data.tokenizer == NO_TOKENIZER) and not config.init:
            change = "set" if self.spec.tokenizers.are_segmented else "leave out"
            raise UserError(
                f"teacher and student must both read raw text, or both segmented; {change} data.tokenizer=none"
            )

    @cached_property
    def checksum(self) -> str:
        return " ".join(tensors_checksum(member.open(), {}) for member in self.members)

    def options(self, corpus: CorpusConfig, config: TrainConfig) -> dict[str, Any]:
        """The search options for a corpus. A tag or a language that only the student will learn is left out."""
        usage, tag = self.spec.usage, (corpus.tag or "").strip()
        is_prompt = self.spec.tokenizers.are_imported and (
            not BRACKETED_TAG.fullmatch(tag) or self.spec.alphabet.is_one_token(tag)
        )
        knows_tag = is_prompt or tag in map(str.strip, (*usage.tags, *usage.inherited_tags))
        target_lang = corpus.target_lang or config.target_lang
        return {
            "raw": bool(usage.subwords),  # which keeps a segmented teacher's subwords apart
            "source_prefix": f"{tag} " if tag and knows_tag else "",
            "source_lang": corpus.source_lang or config.source_lang,
            "target_lang": target_lang if self.spec.takes_target_lang and not tag.endswith(":") else None,
        }
