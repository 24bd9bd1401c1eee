"""What `source_lang` and `target_lang` become for a model: language tokens, a source tag, or nothing."""

from typing import NamedTuple

from nmt.data.tokenizers.tokenizer import Tokenizer, Tokenizers, in_language
from nmt.decode.config import SearchConfig
from nmt.decode.ensemble import EnsembleSpec
from nmt.errors import UserError
from nmt.text.languages import find_language, match_language
from nmt.text.tags import find_language_tag, tag_languages


class Direction(NamedTuple):
    source_prefix: str  # the user's, after any language tag
    tokenizers: Tokenizers  # they write the language tokens
    other_sources: list[Tokenizer]  # as in `EnsembleSpec`
    languages: tuple[str, ...] = ()  # the names of those tokens
    target_token: int | None = None


def choose_direction(spec: EnsembleSpec, config: SearchConfig) -> Direction:
    if not (languages := spec.tokenizers.target.vocabulary.languages):
        return Direction(_source_prefix(spec, config), spec.tokenizers, spec.other_sources)
    names = tuple(name for name, _ in languages)
    source = _language("source_lang", config.source_lang or spec.usage.source_lang, names)
    target = _language("target_lang", config.target_lang or spec.usage.target_lang, names)
    others = [in_language(tokenizer, source) for tokenizer in spec.other_sources]
    tokenizers = spec.tokenizers.in_languages(source, target)
    return Direction(config.source_prefix, tokenizers, others, (source, target), dict(languages)[target])


def _language(key: str, code: str | None, names: tuple[str, ...]) -> str:
    if not code:
        raise UserError(f"this model has {len(names)} languages; give {key}, as a code such as de")
    return find_language(key, code, names)


def _source_prefix(spec: EnsembleSpec, config: SearchConfig) -> str:
    usage, prefix = spec.usage, config.source_prefix
    if not config.target_lang:
        return prefix
    if tags := [tag for tag in (*usage.tags, *usage.inherited_tags) if tag_languages(tag)]:
        tag = find_language_tag(tags, config.source_lang, config.target_lang)
        if not tag_languages(prefix):
            return tag + prefix
        if not prefix.strip().startswith(tag.strip()):
            raise UserError(f"source_prefix={prefix!r} and target_lang={config.target_lang} disagree; leave out one")
    elif not usage.target_lang:
        raise UserError("this model does not say which languages it translates into; leave out target_lang")
    elif not match_language(config.target_lang, (usage.target_lang,)):
        raise UserError(f"this model translates only into {usage.target_lang}, not target_lang={config.target_lang}")
    return prefix
