"""Draws simulated latency against load, for several numbers of replicas."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from celeriac.errors import ConfigError
from celeriac_workers.planning.advice import Advice, Impossible, Profile
from celeriac_workers.planning.simulation import capacity, simulate

_LOADS = (0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95)


def check_file(file: Path) -> None:
    """Before the measuring, which is slow."""
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"{file}: a plot's name should end in .png, .svg or .pdf.")
    if not file.parent.is_dir():
        raise ConfigError(f"{file}: the folder {file.parent} does not exist.")


def draw(
    file: Path,
    model: str,
    profile: Profile,
    advice: Advice | Impossible,
    rate: float,
    p99_s: float,
) -> None:
    cost, advised = (
        (advice.cost, advice.replicas) if isinstance(advice, Advice) else (profile.cost, 0)
    )
    counts = {1, max(1, advised // 2), max(1, advised - 1), advised, 2 * advised}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    lowest_s = p99_s
    for replicas in sorted(counts) if advised else (1, 2, 4, 8):
        rates = [load * replicas * capacity(cost) for load in _LOADS]
        points = {
            at: latency.p99_s
            for at in sorted([rate, *rates])
            if (latency := simulate(cost, replicas, at, profile.samples))
        }
        lowest_s = max(lowest_s, min(points.values()))
        label = f"{replicas} replica{'s' * (replicas > 1)}{' (advised)' * (replicas == advised)}"
        axes.plot(
            list(points), list(points.values()), label=label, lw=1.2 + 1.3 * (replicas == advised)
        )
    axes.plot(rate, p99_s, "kx", label="target")
    axes.axhline(p99_s, color="gray", linestyle=":")
    axes.set(
        title=f"{model}, in batches of up to {cost.max_batch} (simulated queue)",
        xlabel="requests a second",
        ylabel="p99 latency (s)",
        xscale="log",
        ylim=(0, 2 * lowest_s),
    )
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(file, dpi=110)
    except OSError as error:
        raise ConfigError(f"{file} can't be written: {error.strerror}") from None
