"""Saved results as Markdown. Pure."""

import statistics

from benchmarks import report
from benchmarks.peers.targets import best_peer, ratio, scores, values


def markdown(results):
    header = ["Workload", "Unit", "Celeriac", "Peer", "Its figure", "Ratio", "Target", "Result"]
    summary = _table(header, map(_score_row, scores(results)))
    legend = "Each figure is the median of alternated runs, with their range in brackets."
    return "\n\n".join([summary, legend, *map(_contest, results.values())]) + "\n"


def digits(value):
    """The decimals that show about three figures."""
    return 0 if value >= 100 else 1 if value >= 10 else 2


def _score_row(score):
    bound = score.target.bound
    side = "at least" if score.target.figure == "rate" else "at most"
    verdict = "" if bound is None else "met"
    return [
        score.target.name,
        score.unit,
        _spread(score.ours),
        score.peer,
        _spread(score.theirs),
        f"{score.ratio:.2f}x",
        "none" if bound is None else f"{side} {bound:g}x",
        verdict if score.is_met else f"**missed** {score.fault}".strip(),
    ]


def _contest(result):
    rounds = len(next(iter(result["trials"][0]["runs"].values())))
    about = f"{result['note']} Runs: {rounds} each, on {result['machine']}.".strip()
    tables = [_trial(result, trial) for trial in result["trials"]]
    return "\n\n".join([f"### {result['title']}", about, *tables])


def _trial(result, trial):
    best = best_peer(result, trial)
    rows = []
    for label, contender in result["contenders"].items():
        rates = values(trial, label)
        rows.append(
            [
                label,
                contender["version"],
                ", ".join(f"{name}={value}" for name, value in contender["settings"].items()),
                _spread(rates),
                f"{ratio(rates, values(trial, best)):.2f}x" if best else "",
                _spread(values(trial, label, "p50_ms")),
                f"{sum(values(trial, label, 'failed')):,} of {sum(values(trial, label, 'sent')):,}",
                f"{contender['equal']} of {contender['answered']}",
            ]
        )
    header = [trial["name"], "Version", "Settings", trial["unit"], "To the best peer", "p50, ms"]
    return _table([*header, "Failed", "Equal outputs"], rows)


def _spread(figures):
    return report.spread(figures, digits(statistics.median(figures))) if figures else "none"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
