"""What a corpus's `source_lang` and `target_lang` become: the language tokens of `init`, a source tag, or nothing."""

from dataclasses import replace

from nmt.data.config import CorpusConfig, DataConfig
from nmt.errors import UserError
from nmt.formats.model_folder import ModelSpec
from nmt.formats.usage import Usage
from nmt.text.languages import (
    check_language,
    find_language,
    language_code,
    match_language,
    parse_language,
    real_language,
)
from nmt.text.tags import match_language_tag, new_language_tag, tag_languages
from nmt.train.config import TrainConfig


def resolve_languages(config: TrainConfig, parent: ModelSpec | None) -> TrainConfig:
    """Give each corpus its languages and its tag. The top-level options become those that all corpora share."""
    usage = parent.usage if parent else Usage()
    tokens = tuple(name for name, _ in parent.tokenizers.target.vocabulary.languages) if parent else ()
    tags = [tag for tag in (*usage.tags, *usage.inherited_tags) if tag_languages(tag)]
    data = _fill_in(config.data, "source_lang", config.source_lang, usage.source_lang, tokens)
    data = _fill_in(data, "target_lang", config.target_lang, None if tags else usage.target_lang, tokens)
    if not tokens and any(corpus.target_lang for corpus in data.corpora().values()):
        data = _with_tags(data, tags)
    return replace(
        config, data=data, source_lang=_shared(data, "source_lang"), target_lang=_shared(data, "target_lang")
    )


def _fill_in(
    data: DataConfig, side: str, default: str | None, inherited: str | None, tokens: tuple[str, ...]
) -> DataConfig:
    """The language of `init` counts only if no corpus names one, since it would hide a forgotten option."""
    check_language(side, default)
    is_named = any(getattr(corpus, side) for corpus in data.corpora().values())
    is_needed = bool(tokens) or (is_named and side == "target_lang")
    training = data.corpora().keys()

    def fill(key: str, corpus: CorpusConfig, fallback: str | None) -> CorpusConfig:
        check_language(f"{key}.{side}", code := getattr(corpus, side))
        if not corpus.is_given or (side == "target_lang" and not code and tag_languages(corpus.source_prefix())):
            return corpus
        if not (code or fallback) and is_needed:
            raise UserError(f"{key} needs its language; give {key}.{side}, or {side} for all corpora that have none")
        option, code = f"{key}.{side}" if code else side, code or fallback
        code = language_code(find_language(option, code, tokens)) if code and tokens else code
        return replace(corpus, source_lang=code) if side == "source_lang" else replace(corpus, target_lang=code)

    default = default or (None if is_named else inherited)
    data = data.map_corpora(lambda key, corpus: fill(key, corpus, default) if key in training else corpus)
    default = default or _shared(data, side)
    return data.map_corpora(lambda key, corpus: corpus if key in training else fill(key, corpus, default))


def _with_tags(data: DataConfig, known: list[str]) -> DataConfig:
    """A model that has only one target language needs no tag."""
    typed = [tag for corpus in data.corpora().values() if tag_languages(tag := corpus.source_prefix())]
    if not (known or typed) and (only := _shared(data, "target_lang")):
        real_language("target_lang", only)
        return data
    tags = [*known, *typed]

    def tagged(key: str, corpus: CorpusConfig) -> CorpusConfig:
        if not (target := corpus.target_lang):
            return corpus
        if languages := tag_languages(corpus.source_prefix()):
            if not match_language(target, languages[1:]):
                raise UserError(f"{key}.tag={corpus.tag} and {key}.target_lang={target} disagree; leave out one")
            return corpus
        tag = match_language_tag(tags, corpus.source_lang, target)
        tag = tag or new_language_tag(tags, corpus.source_lang, real_language(f"{key}.target_lang", target), key)
        return replace(corpus, tag=(tag + corpus.source_prefix()).strip())

    return data.map_corpora(tagged)


def _shared(data: DataConfig, side: str) -> str | None:
    first, *others = (getattr(corpus, side) for corpus in data.corpora().values())
    return first if first and all(one and parse_language(one) == parse_language(first) for one in others) else None
