"""`celeriac plan`."""

import json
import math
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, BadParameter, Exit, Option, echo

from celeriac import _values as values
from celeriac._rows import BadFile, BadRow
from celeriac.errors import ConfigError
from celeriac_cli.bulk.rows import RowFile
from celeriac_cli.commands import options

if TYPE_CHECKING:
    from celeriac._repository import ModelEntry, Repository

_MAX_SAMPLES = 1000


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise BadParameter("should be a number above 0")
    return value


def plan(
    model: Annotated[
        str, Argument(help="A model's name in the repository, its folder, or a Hugging Face id.")
    ],
    rate: Annotated[float, Option(help="Requests a second.", callback=_positive)],
    p99: Annotated[
        float, Option("--p99", help="Seconds in which 99% are to be answered.", callback=_positive)
    ],
    source: Annotated[str | None, Option(help="The model repository. [default: models]")] = None,
    dtype: options.Dtype = None,
    inputs: Annotated[
        Path | None, Option(help="Sample inputs: .jsonl, .csv or .txt. [default: its examples]")
    ] = None,
    column: Annotated[str | None, Option(help="The column of --inputs to use.")] = None,
    plot: Annotated[Path | None, Option(help="Draw latency against load in this file.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure a model, and work out the replicas and the batch size that a load needs."""
    from celeriac_workers.planning.advice import Impossible, advise, with_queue
    from celeriac_workers.planning.measure import measure
    from celeriac_workers.planning.summary import sentences, summarize

    entry, repository = _find(model, source, dtype)
    samples = _read_samples(inputs, column) if inputs else {}
    if plot:
        try:
            from celeriac_workers.planning.plot import check_file, draw
        except ModuleNotFoundError:
            raise ConfigError(
                "--plot needs matplotlib. From Celeriac's folder, run: pip install '.[plot]'"
            ) from None
        check_file(plot)

    echo(f"Measuring {entry.name}.", err=True)
    profile, host = measure(entry, repository, samples)
    served = with_queue(profile, host)
    advice = advise(served, rate, p99)
    summary = summarize(entry.name, profile, host, advice, rate, p99)
    echo(
        json.dumps(msgspec.to_builtins(summary), indent=2)
        if as_json
        else "\n".join(sentences(summary))
    )
    if plot:
        draw(plot, entry.name, served, advice, rate, p99)
    raise Exit(1 if isinstance(advice, Impossible) else 0)


def _find(model: str, source: str | None, dtype: str | None) -> "tuple[ModelEntry, Repository]":
    from celeriac._hub import is_checkpoint
    from celeriac._repository import read_repository
    from celeriac._settings import load_settings

    settings = load_settings(source=source, dtype=dtype)
    source, folder = settings.repository, Path(model)
    is_name = not ("/" in model or (folder / "model.yaml").exists() or is_checkpoint(folder))
    repository = read_repository(source if is_name else model)
    names = [*repository.models, *repository.broken]
    name = model if is_name or len(names) != 1 else names[0]
    if name in repository.broken:
        raise ConfigError(repository.broken[name])
    if name not in repository.models:
        problem = f"{source} has no model {model}" if is_name else f"{model} is not one model"
        raise ConfigError(f"{problem}. It has: {', '.join(names) or 'none'}.")
    return repository.models[name].with_dtype(settings.dtype), repository


def _read_samples(file: Path, column: str | None) -> dict[str, msgspec.Raw]:
    samples = {}
    for number, row in enumerate(islice(RowFile(file, None, column), _MAX_SAMPLES), 1):
        if isinstance(row, BadRow):
            raise BadFile(f"{file}: {row}")
        samples[f"row {number}"] = msgspec.Raw(values.encode(row))
    if not samples:
        raise BadFile(f"{file}: It has no rows.")
    return samples
