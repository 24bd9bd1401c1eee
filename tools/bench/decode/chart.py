"""A bar chart of speeds."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_OURS, _THEIRS = "#1f6feb", "#a8b1bb"


def draw_bars(panels: dict[str, dict[str, float]], title: str, footnote: str, path: Path) -> None:
    """Each panel has a scale of its own, from zero."""
    heights = [len(rates) for rates in panels.values()]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nmt", "font.size": 9}):
        figure = Figure(figsize=(7, 0.7 + 0.22 * sum(heights) + 0.3 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, rates) in zip(column, panels.items(), strict=True):
            colours = [_OURS if system.startswith("nmt") else _THEIRS for system in rates]
            axes.bar_label(axes.barh(list(rates), list(rates.values()), color=colours), fmt="{:,.0f}", padding=3)
            axes.set_title(name, loc="left", fontsize=9, fontweight="bold")
            axes.set(xticks=[], xlim=(0, 1.1 * max(rates.values())), ylim=(len(rates) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.suptitle(title, fontweight="bold")
        figure.supxlabel(footnote, fontsize=8, color="#57606a")
        figure.savefig(path, metadata={"Date": None, "Creator": None})
