"""Saved results as bar charts: the median, with a whisker over the range."""

import math
import statistics

from matplotlib.figure import Figure

from benchmarks.peers.table import digits
from benchmarks.peers.targets import CELERIAC, best_peer, ratio, values

_OURS, _OURS_APART, _PEER, _PEER_APART = "#2e7d4f", "#9ccbae", "#8a939b", "#cdd2d6"
_HEADLINE = [
    ("flan", 0, "flan-t5-small"),
    ("deadline", 0, "flan-t5-small, overloaded"),
    ("bart", 0, "bart-large-cnn, four beams"),
    ("sst2", 0, "distilbert SST-2"),
    ("iris", 1, "Tiny scikit-learn model"),
    ("iris", 2, "Tiny scikit-learn model"),
]


def headline(results, file):
    """Celeriac as users get it, against each peer at its best."""
    panels = []
    for contest, number, title in _HEADLINE:
        if result := results.get(contest):
            trial = result["trials"][number]
            panels.append((title, result, trial, _best_of_each_server(result, trial)))
    _draw(panels, file, columns=min(2, len(panels)))


def detail(result, file):
    """Every contender, by its full label."""
    labels = {label: label for label in result["contenders"]}
    _draw([(result["title"], result, trial, labels) for trial in result["trials"]], file, columns=1)


def _best_of_each_server(result, trial):
    counted = [label for label, it in result["contenders"].items() if not it["is_apart"]]
    slowest_first = sorted(counted, key=lambda label: statistics.median(values(trial, label)))
    return {label.partition(",")[0]: label for label in slowest_first}


def _draw(panels, file, columns):
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    bars = [max(len(panel[3]) for panel in row) for row in rows]
    figure = Figure(
        figsize=(11 if columns > 1 else 8, 0.3 + 0.7 * len(rows) + 0.25 * sum(bars)),
        layout="constrained",
    )
    grid = figure.add_gridspec(len(rows), columns, height_ratios=bars, hspace=0.08, wspace=0.05)
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(grid[divmod(number, columns)])
        _bars(axes, *panel)
        top = len(panel[3]) - 0.5
        axes.set_ylim(top - bars[number // columns], top)
    caption = f"Medians and ranges of alternated runs. {panels[0][1]['machine']}"
    figure.supxlabel(caption, fontsize=7, color="#555555")
    figure.savefig(file, dpi=140)


def _bars(axes, title, result, trial, labels):
    """`labels` maps the name to show to the contender's label."""
    rates = {name: values(trial, label) for name, label in labels.items()}
    names = sorted(rates, key=lambda name: statistics.median(rates[name]))
    widest = max(map(max, rates.values())) or 1
    best = best_peer(result, trial)
    for row, name in enumerate(names):
        low, middle, high = min(rates[name]), statistics.median(rates[name]), max(rates[name])
        axes.barh(row, middle, height=0.7, color=_color(result["contenders"][labels[name]]))
        axes.plot([low, high], [row, row], color="#222222", linewidth=0.8)
        text, is_ours = f"{middle:,.{digits(middle)}f}", labels[name] == CELERIAC
        if is_ours and best and math.isfinite(times := ratio(rates[name], values(trial, best))):
            text += f"  ({times:.1f}\N{MULTIPLICATION SIGN} the best peer)"
        weight = "bold" if is_ours else "normal"
        axes.text(high + 0.015 * widest, row, text, va="center", fontsize=9, weight=weight)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set(xlim=(0, 2 * widest), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(title, loc="left", fontsize=11, weight="bold", pad=17)
    subtitle = f"{trial['unit']} at {trial['name']}"
    axes.annotate(subtitle, (0, 1), (0, 4), "axes fraction", "offset points", fontsize=9)


def _color(contender):
    if contender["server"] == "celeriac":
        return _OURS_APART if contender["is_apart"] else _OURS
    return _PEER_APART if contender["is_apart"] else _PEER
