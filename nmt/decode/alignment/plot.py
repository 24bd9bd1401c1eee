"""A picture of word alignments."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nmt.errors import UserError
from nmt.io.files import atomic_path, catch_write_errors
from nmt.text.markup.extraction import hide_tags
from nmt.text.sentences import Range
from nmt.text.words import WORD_OR_MARK

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_WORDS, _MAX_LABEL = 200, 30
_INCHES_PER_WORD, _COLOR = 0.3, "#1f77b4"


def plot_alignments(
    source: str, target: str, alignments: Iterable[Sequence[int]], path: str | Path | None = None
) -> "Figure":
    """Draw a grid with a column for each source word and a row for each target word, and fill the aligned cells.

    Returns the matplotlib figure. With `path`, it is also saved, in the format that the suffix names.
    """
    from matplotlib.figure import Figure  # late, since it takes a second

    if alignments is None:
        raise UserError("there are no alignments to plot; translate with alignments=True")
    given = [tuple(link) for link in alignments]
    links = [((link[0], link[1]), (link[2], link[3])) for link in given if len(link) == 4]
    if len(links) < len(given) or not all(
        0 <= a < b <= len(source) and 0 <= c < d <= len(target) for (a, b), (c, d) in links
    ):
        raise UserError("the alignments do not fit these texts; give the source and the translation that they are of")
    columns, rows = _words(source, [link[0] for link in links]), _words(target, [link[1] for link in links])
    if max(len(columns), len(rows)) > _MAX_WORDS:
        raise UserError(f"a plot takes at most {_MAX_WORDS} words on each side; give one sentence")
    width, height = (2 + _INCHES_PER_WORD * len(words) for words in (columns, rows))
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    xs, ys = [columns.index(word) for word, _ in links], [rows.index(word) - 0.5 for _, word in links]
    axes.bar(xs, height=1, width=1, bottom=ys, color=_COLOR)
    for axis, text, words, rotation in ((axes.xaxis, source, columns, 90), (axes.yaxis, target, rows, 0)):
        labels = [text[start:end][:_MAX_LABEL] for start, end in words]
        axis.set_ticks(range(len(words)), labels, rotation=rotation, parse_math=False, usetex=False)
        axis.set_ticks([index + 0.5 for index in range(len(words))], minor=True)
    axes.set(xlim=(-0.5, max(len(columns), 1) - 0.5), ylim=(max(len(rows), 1) - 0.5, -0.5), aspect="equal")
    axes.xaxis.tick_top()
    axes.tick_params(which="both", length=0)
    axes.grid(which="minor", color="0.85")
    if path is not None:
        _save(figure, Path(path))
    return figure


def _words(text: str, linked: Sequence[Range]) -> list[Range]:
    """The linked ranges, and the words outside them and outside tags."""
    visible = hide_tags(text).replace("\N{WORD JOINER}", " ")
    covered = {offset for word in linked for offset in range(*word)}
    return sorted({*linked, *(word.span() for word in WORD_OR_MARK.finditer(visible) if word.start() not in covered)})


def _save(figure: "Figure", path: Path) -> None:
    if (suffix := path.suffix.lower().removeprefix(".")) not in figure.canvas.get_supported_filetypes():
        raise UserError(f"cannot tell the picture's format from the name {path}; end it in .png, .svg or .pdf")
    with catch_write_errors(str(path)), atomic_path(path) as partial:
        figure.savefig(partial, format=suffix, bbox_inches="tight")
