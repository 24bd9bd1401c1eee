"""The quick look that `nmt-train` takes at a corpus, to tell whether it needs `nmt-clean`."""

import random
import shlex
from collections import Counter

from nmt.data.config import CorpusConfig
from nmt.data.corpus import SpooledCorpus
from nmt.data.filters.rules import Rules
from nmt.io.lines import is_rereadable
from nmt.log import log
from nmt.text.languages import base_language

_MIN_PAIRS, _MIN_PAIRS_TO_ALIGN = 200, 1500  # the second is enough to learn a lexicon from a sound corpus
_BLOCKS, _SAMPLE_SIZE, _SAMPLE_CHARACTERS = 6, 4000, 600_000  # at most
_WARNING_SHARE, _NAMED_SHARE = 0.1, 0.01


def warn_if_dirty(spool: SpooledCorpus, corpus: CorpusConfig, key: str, encoding: str) -> None:
    if spool.size < _MIN_PAIRS or "from_target" in corpus.active_transforms():
        return
    pairs = spool.pairs_of_some_blocks(_BLOCKS)
    distinct = list(dict.fromkeys(pairs))  # a small sample would hold few pairs together with their duplicates
    count = min(max(_SAMPLE_CHARACTERS * spool.size // spool.characters, 1), _SAMPLE_SIZE, len(distinct))
    sample = random.Random(0).sample(distinct, count)
    rules = Rules(sample, (base_language(corpus.languages.source), base_language(corpus.languages.target)))
    if rules.is_monolingual:
        return
    reasons, _ = rules.judge(sample)
    passed = [pair for pair, reason in zip(sample, reasons, strict=True) if not reason]
    rules.learn_alignment(passed)
    counts = Counter(filter(None, [*reasons, *rules.judge_alignment(passed)]))
    shares = {reason: found / count * len(distinct) / len(pairs) for reason, found in counts.items()}
    shares["duplicate"] = 1 - len(distinct) / len(pairs)
    if len(passed) >= _MIN_PAIRS_TO_ALIGN and rules.alignment and not rules.alignment.finds_misaligned:
        log.warning(
            f"The two sides of {key} do not seem to translate each other. If they should, look for a line that one of "
            "them lacks, which shifts all later pairs."
        )
    if (total := sum(shares.values())) >= _WARNING_SHARE:
        kinds = [f"{name} {share:.0%}" for name, share in Counter(shares).most_common() if share >= _NAMED_SHARE]
        log.warning(
            f"About {total:.0%} of a sample of {key} looks like noise ({', '.join(kinds)}), which makes a model worse. "
            f"Clean it first: {_command(corpus, encoding)}"
        )


def _command(corpus: CorpusConfig, encoding: str) -> str:
    files = {name: path for name in ("path", "src", "tgt") if (path := getattr(corpus, name))} or {"path": ""}
    options = {f"data.{name}": path if is_rereadable(path) else "FILE" for name, path in files.items()}
    options["data.columns"] = corpus.columns and f"[{','.join(map(str, corpus.columns))}]"
    options["data.encoding"] = encoding != "utf-8" and encoding
    options |= {"source_lang": corpus.languages.source, "target_lang": corpus.languages.target}
    given = [f"{name}={value}" for name, value in options.items() if value]
    return shlex.join(["nmt-clean", *given, "output=clean.tsv", "rejected=rejected.tsv"])
