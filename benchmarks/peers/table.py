"""Saved results as Markdown. Pure."""

import statistics

from benchmarks import report
from benchmarks.peers.targets import best_peer, ratio, scores, values
from benchmarks.workloads import LEAST_COSINE

_SUMMARY = [
    "Workload", "Unit", "Celeriac", "Peer", "Ratio", "With one replica", "Target",
    "Equal outputs", "The peer's", "Result",
]  # fmt: skip
_LEGEND = (
    "Each figure is the median of alternated runs, with their range in brackets. Outputs are "
    "compared with the stock float32 model's, and embeddings are equal from a cosine of "
    f"{LEAST_COSINE}."
)


def markdown(results):
    rows = list(map(_score_row, scores(results)))
    summary = [_table(_SUMMARY, rows)] if rows else []
    return "\n\n".join([*summary, _LEGEND, *map(_contest, results.values())]) + "\n"


def digits(value):
    """The decimals that show about three figures."""
    return 0 if value >= 100 else 1 if value >= 10 else 2


def _score_row(score):
    ours, theirs, single = score.ours, score.theirs, score.one_replica
    verdict = "" if score.target.bound is None else "met"
    return [
        score.target.name,
        score.unit,
        f"{ours.label}: {_spread(ours.figures)}",
        f"{theirs.label}: {_spread(theirs.figures)}",
        f"{score.ratio:.2f}x",
        f"{ratio(single.figures, theirs.figures):.2f}x" if single else "",
        _goal(score.target),
        _equal(ours.contender),
        _equal(theirs.contender),
        verdict if score.is_met else f"**missed** {score.fault}".strip(),
    ]


def _goal(target):
    if target.bound is None:
        return "none"
    goal = f"{'at least' if target.figure == 'rate' else 'at most'} {target.bound:g}x"
    return f"{goal}, {target.equal_share:.0%} equal" if target.equal_share else goal


def _equal(contender):
    count = f"{contender['equal']} of {contender['answered']}"
    if cosine := contender.get("cosine"):
        return f"{count}; mean cosine {cosine['mean']:.7f}, least {cosine['least']:.7f}"
    return count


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
                _equal(contender),
            ]
        )
    header = [trial["name"], "Version", "Settings", trial["unit"], "To the best peer", "p50, ms"]
    return _table([*header, "Failed", "Equal outputs"], rows)


def _spread(figures):
    return report.spread(figures, digits(statistics.median(figures))) if figures else "none"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
