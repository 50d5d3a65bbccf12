import json
import re
from pathlib import Path
from typing import Any

import pytest

from celeriac._manifest import NAME_PATTERN
from celeriac._mlserver import find, translate, version_of
from celeriac._repository import read_repository
from celeriac.errors import ConfigError

SKLEARN = "mlserver_sklearn.SKLearnModel"
MLFLOW = "mlserver_mlflow.MLflowRuntime"


def write(folder: Path, **settings: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "model-settings.json"
    file.write_text(json.dumps(settings, indent=2))
    return file


def test_settings_are_found_at_any_depth_but_not_in_hidden_folders_or_environments(
    tmp_path: Path,
) -> None:
    models = [write(tmp_path / folder) for folder in (".", "iris", "mlruns/0/ab/artifacts/model")]
    write(tmp_path / "mlruns/.trash/0/model")
    write(tmp_path / "env/lib/examples")
    (tmp_path / "env/pyvenv.cfg").touch()

    assert find(tmp_path) == models


def test_linked_folders_are_followed_once(tmp_path: Path) -> None:
    write(tmp_path / "..data/iris")
    (tmp_path / "iris").symlink_to("..data/iris")
    (tmp_path / "iris/up").symlink_to(tmp_path)

    assert find(tmp_path) == [tmp_path / "iris/model-settings.json"]


def test_a_model_defaults_to_its_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    file = write(tmp_path / "wine", implementation=MLFLOW, parameters=None)
    monkeypatch.chdir(file.parent)

    expected = ("wine", {"runtime": "mlflow", "source": "."})
    assert translate(file, tmp_path) == translate(Path(file.name), Path()) == expected
    assert version_of(file) is None


def test_settings_carry_over_even_when_written_as_strings(tmp_path: Path) -> None:
    (tmp_path / "settings.json").write_text('{"debug": "true", "parallel_workers": "10"}')
    file = write(
        tmp_path / "models/v2",
        name="iris",
        implementation=SKLEARN,
        max_batch_size="16",
        max_batch_time="0.5",
        platform="ignored",
        parameters={"uri": "./a.joblib", "version": 2, "extra": {"predict_fn": "predict_proba"}},
    )

    assert translate(file, tmp_path) == (
        "iris",
        {
            "runtime": "sklearn",
            "source": "./a.joblib",
            "batch": {"max_size": 16, "max_wait_s": 0.5},
            "params": {"method": "predict_proba"},
            "replicas": 10,
        },
    )
    assert version_of(file) == "2"


def test_no_parallel_workers_still_means_one_replica(tmp_path: Path) -> None:
    (tmp_path / "settings.json").write_text('{"parallel_workers": 0}')

    assert translate(write(tmp_path, implementation=SKLEARN), tmp_path)[1]["replicas"] == 1


@pytest.mark.parametrize(
    ("uri", "source"),
    [("runs/best", "./runs/best"), ("/mnt/models", "/mnt/models"), ("s3://a/b", "s3://a/b")],
)
def test_a_uri_never_reads_as_a_hub_id(tmp_path: Path, uri: str, source: str) -> None:
    file = write(tmp_path, implementation=MLFLOW, parameters={"uri": uri})

    assert translate(file, tmp_path)[1]["source"] == source


def test_another_implementation_is_told_how_to_port(tmp_path: Path) -> None:
    file = write(tmp_path, implementation="models.MyModel")

    with pytest.raises(ConfigError, match=r"models\.MyModel can't be served.*celeriac\.Model"):
        translate(file, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n  "name": "iris"\n  "implementation": ""\n}', "json, line 3: Expecting ','"),
        ("[]", "json must hold a JSON object"),
        ('{"max_batch_size": "many"}', "json: max_batch_size: Input should be a valid integer"),
    ],
)
def test_a_mistake_is_located(tmp_path: Path, text: str, message: str) -> None:
    file = write(tmp_path)
    file.write_text(text)

    with pytest.raises(ConfigError, match=f"model-settings.{message}"):
        translate(file, tmp_path)


def test_a_file_saved_on_windows_reads_as_the_clean_one(tmp_path: Path) -> None:
    file = write(tmp_path, name="iris", implementation=SKLEARN)
    clean = translate(file, tmp_path)
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")

    assert translate(file, tmp_path) == clean


def write_version(root: Path, folder: str, version: Any) -> None:
    write(root / folder, name="iris", implementation=SKLEARN, parameters={"version": version})


def test_the_highest_version_keeps_the_name_and_the_others_load_on_demand(tmp_path: Path) -> None:
    for folder, version in [("a", "v0.9"), ("b", "v0.10"), ("c", "v0.2")]:
        write_version(tmp_path, folder, version)

    repository = read_repository(str(tmp_path))

    assert repository.broken == {}
    assert {
        name: (entry.folder.name, entry.manifest.preload)
        for name, entry in repository.models.items()
    } == {"iris": ("b", True), "iris--v0.9": ("a", False), "iris--v0.2": ("c", False)}
    assert list(repository.models["iris"].versions.items()) == [
        ("v0.2", "iris--v0.2"),
        ("v0.9", "iris--v0.9"),
        ("v0.10", "iris"),
    ]


def test_versions_that_cannot_be_part_of_a_name_are_still_told_apart(tmp_path: Path) -> None:
    for folder, version in [("a", "1+x"), ("b", "1 x"), ("c", "2")]:
        write_version(tmp_path, folder, version)

    names = read_repository(str(tmp_path)).models

    assert len(names) == 3
    assert all(re.fullmatch(NAME_PATTERN, name) for name in names)


@pytest.mark.parametrize("versions", [(1, 1), (None, None), (1, None)])
def test_namesakes_need_a_version_each(tmp_path: Path, versions: tuple[Any, Any]) -> None:
    for folder, version in zip("ab", versions, strict=True):
        write_version(tmp_path, folder, version)

    repository = read_repository(str(tmp_path))

    assert repository.models["iris"].folder.name == "a"
    assert "is also named iris" in repository.broken["iris"]


def test_every_broken_folder_of_an_mlruns_tree_is_reported(tmp_path: Path) -> None:
    for run in "ab":
        write(tmp_path / f"mlruns/0/{run}/artifacts/model", implementation="models.Mine")

    assert len(read_repository(str(tmp_path)).broken) == 2


def test_content_types_are_read_for_the_request_and_for_each_input(tmp_path: Path) -> None:
    inputs = [{"name": "photo", "parameters": {"content_type": "base64"}}, {"name": "age"}]
    write(
        tmp_path, name="m", implementation=MLFLOW, inputs=inputs, parameters={"content_type": "pd"}
    )

    entry = read_repository(str(tmp_path)).models["m"]

    assert entry.content_types == {"photo": "base64", "": "pd"}
