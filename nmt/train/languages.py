"""What a corpus's `source_lang` and `target_lang` become: the language tokens of `init`, a source tag, or nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nmt.data.config import CorpusConfig, CorpusLanguages, DataConfig
from nmt.errors import UserError
from nmt.text.language_tags import LanguageTag, language_tag, language_tags, match_tag, new_tag
from nmt.text.languages import (
    check_language,
    find_language,
    language_code,
    match_language,
    real_language,
    shared_language,
)
from nmt.train.config import TrainConfig


class InitLanguages(NamedTuple):
    """What the model that a run starts from knows about languages."""

    source_lang: str | None = None
    target_lang: str | None = None
    tokens: tuple[str, ...] = ()
    tags: Sequence[str] = ()


def resolve_languages(config: TrainConfig, init: InitLanguages) -> TrainConfig:
    """Fill in each corpus's `languages`. The user's own options stay as they are, so run.yaml repeats those."""
    data, corpora = config.data, config.data.given_corpora()
    sources = _choose("source_lang", config.source_lang, init.source_lang, data, init.tokens)
    targets = _choose("target_lang", config.target_lang, init.target_lang, data, init.tokens)
    tags = language_tags([*init.tags, *(corpus.tag or "" for corpus in corpora.values())])
    trained = [targets[key] for key in data.corpora() if targets[key]]
    needs_tags = not init.tokens and bool(tags or (trained and not shared_language(trained)))

    def resolved(key: str, corpus: CorpusConfig) -> CorpusConfig:
        if key not in corpora:
            return corpus
        source, target = sources[key], targets[key]
        if target and not (init.tokens or needs_tags) and (corpus.target_lang or config.target_lang):
            real_language(f"{key}.target_lang" if corpus.target_lang else "target_lang", target)
        tag = _tag(key, corpus, source, target, tags) if needs_tags and target else ""
        return replace(corpus, languages=CorpusLanguages(source, target, tag))

    return replace(config, data=data.map_corpora(resolved))


def model_languages(data: DataConfig) -> dict[str, str | None]:
    """The languages that all training corpora share, which become the model's defaults."""
    sources, targets, _ = zip(*(corpus.languages for corpus in data.corpora().values()), strict=True)
    return {"source_lang": shared_language(sources), "target_lang": shared_language(targets)}


def _choose(
    option: str, default: str | None, inherited: str | None, data: DataConfig, tokens: tuple[str, ...]
) -> dict[str, str | None]:
    """Each corpus's language for one side: its own, or the top-level one, or the one that the training corpora share.

    That of `init` counts only if no training corpus names one, since it would hide a forgotten option.
    """
    corpora, training = data.given_corpora(), data.corpora()
    codes: dict[str, str | None] = {key: getattr(corpus, option) for key, corpus in corpora.items()}
    for key, code in [(option, default), *((f"{key}.{option}", code) for key, code in codes.items())]:
        check_language(key, code)
    is_named = any(map(codes.get, training))
    unset = [key for key in corpora if not codes[key] and (tokens or not _names_its_task(corpora[key], option))]
    if default and not unset and not any(match_language(default, (one,)) for one in _stated(corpora, option)):
        raise UserError(
            f"{option}={default} has no effect, since each corpus has its own language or task; leave it out"
        )
    codes |= {key: default or (None if is_named else inherited) for key in unset if key in training}
    shared = default or shared_language([codes[key] for key in training])
    codes |= {key: shared for key in unset if key not in training}
    is_needed = tokens or (is_named and option == "target_lang")
    if missing := [key for key in unset if is_needed and not codes[key]]:
        key = missing[0]
        raise UserError(f"{key} needs its language; give {key}.{option}, or {option} for all corpora that have none")
    if not tokens:
        return codes
    names = {key: f"{key}.{option}" if key not in unset else option for key in codes}
    return {key: language_code(find_language(names[key], code or "", tokens)) for key, code in codes.items()}


def _names_its_task(corpus: CorpusConfig, option: str) -> bool:
    """Whether its tag, such as <2de> or T5's summarize:, takes the place of a target language."""
    tag = (corpus.tag or "").strip()
    return option == "target_lang" and bool(language_tag(tag) or tag.endswith(":"))


def _stated(corpora: dict[str, CorpusConfig], option: str) -> list[str]:
    tags = language_tags(corpus.tag or "" for corpus in corpora.values()) if option == "target_lang" else []
    return [*filter(None, (getattr(corpus, option) for corpus in corpora.values())), *(tag.target for tag in tags)]


def _tag(key: str, corpus: CorpusConfig, source: str | None, target: str, tags: list[LanguageTag]) -> str:
    if own := language_tag(corpus.tag or ""):
        if not match_tag([own], source if corpus.source_lang else None, target):
            raise UserError(f"{key}.tag={corpus.tag} and the languages of {key} disagree; leave out one")
        return ""
    if known := match_tag(tags, source, target):
        return known.text
    source_language = real_language(f"{key}.source_lang", source) if source and tags and tags[0].source else None
    if not (tag := new_tag(tags, source_language, real_language(f"{key}.target_lang", target))):
        raise UserError(
            f"this model's prefixes name two languages, and {key} goes from {source or 'an unknown one'} to {target}; "
            "set source_lang, or for text in one language, leave out target_lang"
        )
    return tag
