"""`celeriac check`."""

import json

from typer import Exit, echo

from celeriac_cli.commands import options


def check(
    source: options.Source = None, dtype: options.Dtype = None, as_json: options.AsJson = False
) -> None:
    """Validate a repository's manifests, without loading a model."""
    from celeriac._repository import read_repository
    from celeriac._settings import load_settings

    settings = load_settings(source=source, dtype=dtype)
    source = settings.repository
    repository = read_repository(source, settings.dtype)
    problems = [line for problem in repository.broken.values() for line in problem.splitlines()]
    problems += repository.warnings
    if not repository.models and not problems:
        problems.append(f"{source}: no folder in it has a model.yaml or a model-settings.json")

    if as_json:
        models = {
            name: entry.manifest.model_dump(mode="json")
            for name, entry in repository.models.items()
        }
        echo(json.dumps({"models": models, "problems": problems}, indent=2))
    else:
        for name, entry in repository.models.items():
            echo(f"ok  {name} ({entry.manifest.runtime}, {entry.manifest.source})")
        for problem in problems:
            echo(problem, err=True)
    raise Exit(1 if problems else 0)
