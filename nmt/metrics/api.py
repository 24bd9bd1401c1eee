"""`nmt.score`, which turns lists of lines and paths into the options of `nmt-score`."""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from nmt.errors import UserError
from nmt.io.files import is_glob
from nmt.io.lines import trim_line
from nmt.metrics.config import GroupConfig, ScoreConfig
from nmt.metrics.report import Scores, report

Text = Iterable[str] | os.PathLike[str]  # lines, or a file; a bare string is a file's name


def score(
    hypotheses: Text | Mapping[str, Text | Iterable[Text]],
    references: Text | Iterable[Text] | Mapping[str, Text],
    *,
    sources: Text | None = None,
    metric: str | Sequence[str] | None = None,
    tokenize: str | None = None,
    lowercase: bool = False,
    join_subwords: bool | None = None,
    sentence_level: bool = False,
    by_type: bool = False,
    paired_test: str = ScoreConfig.paired_test,
    input_format: str = ScoreConfig.input_format,
    columns: Sequence[int | str] | None = None,
    encoding: str = ScoreConfig.encoding,
) -> Scores:
    """Score translations or corrections as `nmt-score` does, with its options. Each text is a list of lines or a path.

    `hypotheses` may be a dict by name, whose first entry is the baseline. With one text for each name, systems are
    compared by `paired_test`. With a list of texts or a glob, groups of runs are compared by Welch's t-test.

    Several `references` are a list or a dict of texts, or a list of references for each sentence.
    """
    inputs = _Inputs()
    config = ScoreConfig(
        metric=_metric_names(metric),
        tokenize=tokenize,
        lowercase=lowercase,
        join_subwords=join_subwords,
        sentence_level=sentence_level,
        by_type=by_type,
        paired_test=paired_test,
        input_format=input_format,
        columns=columns,  # type: ignore[arg-type]
        encoding=encoding,
    )
    names: list[str] = []
    if isinstance(hypotheses, Mapping):
        names = list(map(str, hypotheses))
        config.hyp, config.groups = inputs.add_comparison(hypotheses)
    else:
        config.hyp = inputs.add(hypotheses, "hypotheses")
    config.ref = inputs.add_references(references)
    config.src = None if sources is None else inputs.add(sources, "sources")
    inputs.check_lengths()
    return report(config, inputs.texts, names)


def _metric_names(metric: Any) -> Any:
    """As on the command line, case does not matter, and commas separate names. Other types are rejected later."""
    names = metric.split(",") if isinstance(metric, str) else metric
    if isinstance(names, list | tuple):
        return [name.strip().lower() if isinstance(name, str) else name for name in names]
    return names if names is None else [names]


class _Inputs:
    """Each method returns paths. Lines are kept in `texts`, under a name that stands in for one."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = {}

    def add(self, text: Any, name: str) -> str:
        if _is_path(text):
            if isinstance(text, str) and not os.path.exists(text):  # noqa: PTH110 (a sentence may be too long for it)
                raise UserError(f"{name} is a string, but no file is called {_show(text)}; give a list of lines")
            return os.fspath(text)
        lines = _to_list(text, name)
        for index, line in enumerate(lines):
            if not isinstance(line, str):
                hint = "give one string for each sentence" + ", or a dict of systems by name" * (name == "hypotheses")
                raise UserError(f"{name}[{index}] is {_show(line)}; {hint}")
        if lines and all(map(os.path.isfile, lines)):
            raise UserError(f"{name} lists files, but strings in a list are sentences; give each as a pathlib.Path")
        self.texts[f"<{name}>"] = list(map(trim_line, lines))
        return f"<{name}>"

    def add_comparison(self, systems: Mapping[Any, Any]) -> tuple[Any, dict[str, GroupConfig]]:
        """Return the options `hyp` and `groups`."""
        if not systems:
            raise UserError("hypotheses is an empty dict; give at least one system")
        runs, has_groups = {}, False
        for key, value in systems.items():
            name = f"hypotheses[{key!r}]"
            if not _is_path(value):
                value = _to_list(value, name)
            if not isinstance(value, list) and is_glob(os.fspath(value)):
                runs[str(key)], has_groups = [os.fspath(value)], True
            elif _has_texts(value):
                runs[str(key)], has_groups = [self.add(run, f"{name}[{at}]") for at, run in enumerate(value)], True
            else:
                runs[str(key)] = [self.add(value, name)]
        if has_groups:
            return ScoreConfig.hyp, {name: GroupConfig(hyp=paths) for name, paths in runs.items()}
        return [path for (path,) in runs.values()], {}

    def add_references(self, references: Any) -> list[str]:
        if not isinstance(references, Mapping):
            references = references if _is_path(references) else _to_list(references, "references")
            if not _has_texts(references):
                return [self.add(references, "references")]
            references = dict(enumerate(self._to_streams(references)))
        if not references:
            raise UserError("references is an empty dict; give at least one text")
        return [self.add(_fill_missing(text, key), f"references[{key!r}]") for key, text in references.items()]

    def check_lengths(self) -> None:
        if len(names := {len(lines): name[1:-1] for name, lines in reversed(self.texts.items())}) > 1:
            sizes = " and ".join(f"{name} has {length}" for length, name in reversed(names.items()))
            raise UserError(f"each list must have one line for each sentence, but {sizes}")

    def _to_streams(self, references: list[Any]) -> list[Any]:
        """sacrebleu takes [references][sentences], and Hugging Face's evaluate takes [sentences][references]."""
        if any(isinstance(one, str) for one in references):
            raise UserError("references mixes strings with lists or paths; give only strings, or only lists and paths")
        if any(map(_is_path, references)):
            return references
        rows = [_to_list(row, f"references[{index}]") for index, row in enumerate(references)]
        hypotheses = next(iter(self.texts.values()), None)
        # A file's length is not known yet. A wrong guess at it ends in an error, never in a wrong score.
        if len(rows) != (max(len(rows), *map(len, rows)) if hypotheses is None else len(hypotheses)):
            return rows
        streams = list(map(list, zip_longest(*rows)))
        if streams != rows and all(len(row) == len(rows) for row in rows):
            raise UserError(
                f"references is {len(rows)} lists of {len(rows)}, so each list could belong to a sentence or to a "
                "translator; give a dict with a line for every sentence in each value, as in {'a': [...], 'b': [...]}"
            )
        has_words = hypotheses and 2 * sum(" " in line.strip() for line in hypotheses) > len(hypotheses)
        if has_words and streams[1:] and not any(" " in str(line) for row in rows for line in row):
            raise UserError("references seems to hold lists of tokens; give each reference as one string")
        return streams or [[""] * len(rows)]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _has_texts(value: Any) -> bool:
    """Whether this is a list of texts, as opposed to one text."""
    return isinstance(value, list) and any(
        isinstance(one, Iterable | os.PathLike) and not isinstance(one, str) for one in value
    )


def _to_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, Iterable) or isinstance(value, bytes | Mapping | set | frozenset):
        raise UserError(f"{name} must be a list of lines or a path, not {_show(value)}")
    return list(value)


def _fill_missing(text: Any, key: object) -> Any:
    """sacrebleu marks a missing reference by None, and nmt by a blank line."""
    return text if _is_path(text) else ["" if line is None else line for line in _to_list(text, f"references[{key!r}]")]


def _show(value: object) -> str:
    return " ".join(reprlib.repr(value).split())
