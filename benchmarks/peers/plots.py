"""Saved results as bar charts: the median, with a whisker over the range."""

import math
import statistics

from matplotlib.figure import Figure

from benchmarks.peers.table import digits
from benchmarks.peers.targets import best_celeriac, best_peer, ratio, values

_FASTEST_OURS, _OURS, _PEER = "#2e7d4f", "#9ccbae", "#8a939b"
_HEADLINE = [
    ("flan", 0, "flan-t5-small"),
    ("bart", 0, "bart-large-cnn, four beams"),
    ("chat", 0, "SmolLM2-135M-Instruct"),
    ("chat", 1, "SmolLM2-135M-Instruct"),
    ("sst2", 0, "distilbert SST-2"),
    ("minilm", 0, "all-MiniLM-L6-v2"),
    ("deadline", 0, "flan-t5-small, overloaded"),
    ("iris", 1, "Tiny scikit-learn model"),
]


def headline(results, file):
    """The contenders that count in a target."""
    panels = []
    for contest, number, title in _HEADLINE:
        if result := results.get(contest):
            labels = [label for label, it in result["contenders"].items() if not it["is_unranked"]]
            panels.append((title, result, result["trials"][number], labels))
    _draw(panels, file, columns=min(2, len(panels)))


def detail(result, file):
    """Every contender."""
    labels = list(result["contenders"])
    _draw([(result["title"], result, trial, labels) for trial in result["trials"]], file, columns=1)


def _draw(panels, file, columns):
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    bars = [max(len(panel[3]) for panel in row) for row in rows]
    figure = Figure(
        figsize=(13 if columns > 1 else 8, 0.3 + 0.7 * len(rows) + 0.25 * sum(bars)),
        layout="constrained",
    )
    grid = figure.add_gridspec(len(rows), columns, height_ratios=bars, hspace=0.08, wspace=0.05)
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(grid[divmod(number, columns)])
        _bars(axes, *panel)
        top = len(panel[3]) - 0.5
        axes.set_ylim(top - bars[number // columns], top)
    caption = (
        "Medians and ranges of alternated runs. Where some outputs differ from those of "
        f"stock float32, the share that is equal is shown.\n{panels[0][1]['machine']}"
    )
    figure.supxlabel(caption, fontsize=7, color="#555555")
    figure.savefig(file, dpi=140)


def _bars(axes, title, result, trial, labels):
    rates = {label: values(trial, label) for label in labels}
    labels = sorted(labels, key=lambda label: statistics.median(rates[label]))
    widest = max(map(max, rates.values())) or 1
    ours, peer = best_celeriac(result, trial), best_peer(result, trial)
    for row, label in enumerate(labels):
        contender = result["contenders"][label]
        low, middle, high = min(rates[label]), statistics.median(rates[label]), max(rates[label])
        color = _OURS if contender["server"] == "celeriac" else _PEER
        axes.barh(row, middle, height=0.7, color=_FASTEST_OURS if label == ours else color)
        axes.plot([low, high], [row, row], color="#222222", linewidth=0.8)
        text = f"{middle:,.{digits(middle)}f}"
        if contender["equal"] < contender["answered"]:
            text += f"  ({100 * contender['equal'] // contender['answered']}% equal)"
        weight = "bold" if label == ours else "normal"
        axes.text(high + 0.015 * widest, row, text, va="center", fontsize=9, weight=weight)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set(xlim=(0, 1.6 * widest), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    if ours and peer and math.isfinite(times := ratio(rates[ours], rates[peer])):
        title += f": {times:.2f}\N{MULTIPLICATION SIGN} the best peer"
    axes.set_title(title, loc="left", fontsize=10, weight="bold", pad=17)
    subtitle = f"{trial['unit']} at {trial['name']}"
    axes.annotate(subtitle, (0, 1), (0, 4), "axes fraction", "offset points", fontsize=9)
