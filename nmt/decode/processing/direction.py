"""What `source_lang` and `target_lang` become for a model: language tokens, a source tag, or nothing."""

from typing import NamedTuple

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers, in_language
from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.errors import UserError
from nmt.formats.usage import Usage
from nmt.text.language_tags import find_tag, language_tag, match_tag
from nmt.text.languages import find_language, match_language


class Direction(NamedTuple):
    source_prefix: str  # the user's, after any language tag
    tokenizers: Tokenizers  # they write the language tokens
    other_sources: list[Tokenizer]  # as in `EnsembleSpec`
    languages: tuple[str, ...] = ()  # the names of those tokens
    target_token: int | None = None


def choose_direction(spec: EnsembleSpec, config: SearchConfig) -> Direction:
    if not (languages := spec.tokenizers.target.vocabulary.languages):
        return Direction(_source_prefix(spec.usage, config), spec.tokenizers, spec.other_sources)
    names = spec.tokenizers.target.vocabulary.language_names
    source = _language("source_lang", config.source_lang or spec.usage.source_lang, names)
    target = _language("target_lang", config.target_lang or spec.usage.target_lang, names)
    others = [in_language(tokenizer, source) for tokenizer in spec.other_sources]
    tokenizers = spec.tokenizers.in_languages(source, target)
    return Direction(config.source_prefix, tokenizers, others, (source, target), dict(languages)[target])


def _language(key: str, code: str | None, names: tuple[str, ...]) -> str:
    if not code:
        raise UserError(f"this model has {len(names)} languages; give {key}, as a code such as de")
    return find_language(key, code, names)


def _source_prefix(usage: Usage, config: SearchConfig) -> str:
    prefix, target = config.source_prefix, config.target_lang
    if not target:
        return prefix
    if usage.language_tags:
        return _with_language_tag(usage, config.source_lang, target, prefix)
    if not usage.target_lang:
        raise UserError(
            "this model does not say which languages it translates into; leave out target_lang, and give any prompt "
            "that it needs as source_prefix"
        )
    if not match_language(target, (usage.target_lang,)):
        raise UserError(f"this model translates only into {usage.target_lang}, not target_lang={target}")
    return prefix


def _with_language_tag(usage: Usage, source: str | None, target: str, prefix: str) -> str:
    """Without a `prefix`, what training always put after the language's tag comes with it, as in "<2de> <formal> "."""
    tags = usage.language_tags
    usual = match_tag(tags, usage.source_lang, target) if usage.source_lang and not source else None
    tag = (usual or find_tag(tags, source, target)).text
    if own := language_tag(prefix):
        if own.text != tag:
            raise UserError(f"source_prefix={prefix!r} and target_lang={target} disagree; leave out one")
        return prefix
    trained = [one for one in usage.tags if one.startswith(tag)]
    if prefix or not trained or tag in trained:
        return tag + prefix
    if trained[1:]:
        choices = ", ".join(f'"{one.removeprefix(tag)}"' for one in trained)
        raise UserError(f"for target_lang={target}, this model needs a source_prefix too; give one of {choices}")
    return trained[0]
