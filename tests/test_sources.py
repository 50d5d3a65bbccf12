import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import huggingface_hub
import pytest

from celeriac.errors import ConfigError
from celeriac_workers.sources import ADAPTER, fetch, fingerprint, needed_files

FLAN = "google/flan-t5-small"
FETCH = (
    "import sys, pathlib; from celeriac_workers.sources import fetch;"
    "print(fetch(sys.argv[1], pathlib.Path(), sys.argv[2]).path)"
)


class FileServer(ThreadingHTTPServer):
    """Serves `body` at every path. While `flowing` is clear, a download stops halfway."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/weights/model.onnx"
        self.body = b"first weights"
        self.status = 200
        self.downloads: list[str] = []
        self.halfway = threading.Event()
        self.flowing = threading.Event()
        self.flowing.set()


class FileHandler(BaseHTTPRequestHandler):
    server: FileServer

    def do_HEAD(self) -> None:
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.send_header("ETag", self.server.body.hex())
        self.end_headers()

    def do_GET(self) -> None:
        self.server.downloads.append(self.path)
        self.do_HEAD()
        self.wfile.write(self.server.body[:5])
        self.server.halfway.set()
        self.server.flowing.wait()
        self.wfile.write(self.server.body[5:])

    def log_message(self, *args: Any) -> None:
        pass


@pytest.fixture
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def server(cache: None) -> Iterator[FileServer]:
    with FileServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.flowing.set()
        server.shutdown()


@pytest.fixture
def s3(cache: None, monkeypatch: pytest.MonkeyPatch) -> Iterator[Any]:
    import boto3
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    mock = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    mock.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*mock.get_host_and_port()))
    bucket = boto3.Session().resource("s3").create_bucket(Bucket="models")
    yield bucket
    bucket.objects.delete()
    mock.stop()


def test_a_path_is_read_from_the_models_folder(tmp_path: Path) -> None:
    weights = tmp_path / "my weights" / "model.joblib"
    weights.parent.mkdir()
    weights.touch()

    for source in ("my weights/model.joblib", str(weights), weights.as_uri()):
        assert fetch(source, tmp_path, "sklearn").path == weights
    assert fetch(".", tmp_path, "sklearn").path == tmp_path


@pytest.mark.parametrize(
    ("source", "runtime"),
    [
        ("modle.joblib", "sklearn"),
        ("modle", "mlflow"),
        ("./checkpoint", "seq2seq"),
        ("weights/best", "seq2seq"),
        ("a/b/c", "embedding"),
        ("file://gone", "onnx"),
    ],
)
def test_a_mistyped_path_is_not_blamed_on_the_hub(
    tmp_path: Path, source: str, runtime: str
) -> None:
    (tmp_path / "weights").mkdir()

    with pytest.raises(ConfigError, match=rf"^The source {tmp_path}/\S+ does not exist\.$"):
        fetch(source, tmp_path, runtime)


def test_a_fingerprint_follows_the_files_and_not_their_by_products(tmp_path: Path) -> None:
    weights = tmp_path / "data" / "weights"
    weights.parent.mkdir()
    weights.write_text("one")
    os.utime(weights, (1, 1))
    before = fingerprint(tmp_path), fingerprint(weights)

    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "model.pyc").touch()
    (tmp_path / ".model.py.swp").touch()
    assert fingerprint(tmp_path) == before[0]

    weights.write_text("two")
    assert fingerprint(tmp_path) != before[0]
    assert fingerprint(weights) != before[1]


SETTINGS = ["config.json", "modules.json", "spiece.model"]
OTHER_FORMATS = ["tf_model.h5", "flax_model.msgpack", "onnx/config.json", "onnx/model_int8.onnx"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
POOLING = "1_Pooling/config.json"
TEMPLATES = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
LORA = ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize(
    ("runtime", "weights", "expected"),
    [
        ("seq2seq", ["pytorch_model.bin", *SHARDS], [*SETTINGS, *SHARDS]),
        ("seq2seq", ["pytorch_model.bin", "training_args.bin"], [*SETTINGS, "pytorch_model.bin"]),
        ("seq2seq", [], []),
        ("text-generation", [*TEMPLATES, *SHARDS], [*SETTINGS, *TEMPLATES, *SHARDS]),
        ("text-generation", [*LORA, "adapter_model.bin", "optimizer.pt"], [*SETTINGS, *LORA]),
        ("text-generation", [*LORA, *SHARDS], [*SETTINGS, LORA[0], *SHARDS, LORA[1]]),
        (ADAPTER, [*LORA, *SHARDS], [*SETTINGS, LORA[0], POOLING, LORA[1]]),
        (ADAPTER, SHARDS, []),
        ("embedding", ["model.safetensors"], [*SETTINGS, POOLING, "model.safetensors"]),
        ("onnx", [*SHARDS, "onnx/model.onnx"], ["onnx/model.onnx"]),
        ("onnx", ["net.onnx", "net.onnx_data"], ["net.onnx", "net.onnx_data"]),
        ("sklearn", ["model.pkl", "model.skops"], ["model.skops"]),
        ("sklearn", ["model.pkl", "shaping.py"], ["model.pkl", "shaping.py"]),
    ],
)
def test_only_what_the_runtime_reads_is_downloaded(
    runtime: str, weights: list[str], expected: list[str]
) -> None:
    assert needed_files([*SETTINGS, *OTHER_FORMATS, POOLING, *weights], runtime) == expected


@pytest.mark.parametrize("runtime", ["embedding", "rerank"])
def test_every_module_of_a_sentence_transformer_comes_with_one_copy_of_its_weights(runtime):
    needed = [
        "modules.json",
        "0_Transformer/vocab.txt",
        "0_Transformer/model.safetensors",
        "1_Router/query_0_Dense/config.json",
        "1_Router/query_0_Dense/pytorch_model.bin",
        "head/config.json",
        "head/model.safetensors",
    ]
    needless = ["0_Transformer/pytorch_model.bin", "0_Transformer/onnx/model.onnx", "eval/a.json"]

    assert sorted(needed_files(needed + needless, runtime, ["", "head"])) == sorted(needed)


@pytest.mark.parametrize("runtime", ["transformers", "speech-to-text"])
def test_processors_are_downloaded_and_other_precisions_are_not(runtime):
    needed = ["preprocessor_config.json", "qformer_tokenizer/vocab.txt", "model.safetensors"]
    needless = ["model-fp16.safetensors", "model.fp32.safetensors", "pytorch_model.bin"]

    assert needed_files(needed + needless, runtime) == needed


def test_a_hub_model_is_known_by_its_commit_and_works_offline_once_cached(tmp_path: Path) -> None:
    fetched = fetch(FLAN, tmp_path, "seq2seq")
    offline = subprocess.check_output(
        [sys.executable, "-c", FETCH, FLAN, "seq2seq"], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )

    assert (fetched.path / "model.safetensors").is_file()
    assert fetched.path.name.startswith(fetched.fingerprint)
    assert fetch(f"{FLAN}@{fetched.path.name}", tmp_path, "seq2seq") == fetched
    assert offline.decode().strip() == str(fetched.path)


def test_a_hub_model_loads_even_if_its_commit_cannot_be_recorded(tmp_path, monkeypatch) -> None:
    def by_commit_only(repo, name, revision):
        if revision is None:
            raise FileNotFoundError(name)
        return download(repo, name, revision=revision)

    download = huggingface_hub.hf_hub_download
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", by_commit_only)

    fetched = fetch("google/flan-t5-small", tmp_path, "seq2seq")

    assert (fetched.path / "model.safetensors").is_file()


def test_a_hub_model_without_weights_for_the_runtime_says_so(tmp_path: Path) -> None:
    with pytest.raises(ConfigError, match="no weights that the sklearn runtime can load"):
        fetch(FLAN, tmp_path, "sklearn")


def test_a_url_is_downloaded_once_with_progress(
    server: FileServer, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    with ThreadPoolExecutor() as pool:
        [fetched] = set(pool.map(lambda _: fetch(server.url, tmp_path, "onnx"), range(4)))

    assert fetched.path.name == "model.onnx"
    assert fetched.path.read_bytes() == b"first weights"
    assert len(server.downloads) == 1
    assert "model.onnx: 100%" in capsys.readouterr().err


def test_a_changed_url_is_downloaded_beside_the_version_in_use(
    server: FileServer, tmp_path: Path
) -> None:
    old = fetch(server.url, tmp_path, "onnx")
    server.body = b"other weights"
    new = fetch(server.url, tmp_path, "onnx")

    assert old.fingerprint != new.fingerprint
    assert (old.path.read_bytes(), new.path.read_bytes()) == (b"first weights", b"other weights")


def test_a_cached_url_outlives_its_server(server: FileServer, tmp_path: Path) -> None:
    fetched = fetch(server.url, tmp_path, "onnx")
    server.shutdown()
    server.server_close()

    assert fetch(server.url, tmp_path, "onnx") == fetched


def test_a_killed_download_leaves_nothing_that_is_taken_for_the_model(
    server: FileServer, tmp_path: Path
) -> None:
    server.flowing.clear()
    with subprocess.Popen([sys.executable, "-c", FETCH, server.url, "onnx"]) as replica:
        assert server.halfway.wait(60)
        replica.kill()
    server.flowing.set()

    assert fetch(server.url, tmp_path, "onnx").path.read_bytes() == b"first weights"


def test_a_signed_url_is_sent_as_written(server: FileServer, tmp_path: Path) -> None:
    fetched = fetch(f"{server.url}?signature=a%2Fb%3D", tmp_path, "onnx")

    assert server.downloads == ["/weights/model.onnx?signature=a%2Fb%3D"]
    assert fetched.path.name == "model.onnx"


@pytest.mark.parametrize("status", [403, 404])
def test_a_refused_url_names_the_status_and_hides_the_signature(
    server: FileServer, tmp_path: Path, status: int
) -> None:
    server.status = status

    with pytest.raises(ConfigError, match=f"model.onnx: the server answered {status}") as refusal:
        fetch(f"{server.url}?signature=secret", tmp_path, "onnx")
    assert "secret" not in str(refusal.value)


def test_an_unknown_scheme_lists_the_known_ones(tmp_path: Path) -> None:
    with pytest.raises(ConfigError, match="https://, http://, s3://"):
        fetch("htps://127.0.0.1/model.onnx", tmp_path, "onnx")


def test_s3_gives_a_file_or_a_whole_folder_and_notices_changes(s3: Any, tmp_path: Path) -> None:
    for key in ("wine/", "wine/MLmodel", "wine/data/model.pkl", "wine-old/MLmodel"):
        s3.put_object(Key=key, Body=b"" if key.endswith("/") else key.encode())

    folder = fetch("s3://models/wine", tmp_path, "mlflow")
    file = fetch("s3://models/wine/data/model.pkl", tmp_path, "sklearn")
    s3.put_object(Key="wine/MLmodel", Body=b"retrained")

    assert sorted(path.name for path in folder.path.iterdir()) == ["MLmodel", "data"]
    assert (folder.path / "data/model.pkl").read_bytes() == b"wine/data/model.pkl"
    assert (file.path.name, file.path.read_bytes()) == ("model.pkl", b"wine/data/model.pkl")
    for source in ("s3://models/wine", "s3://models/wine/"):
        assert (fetch(source, tmp_path, "mlflow").path / "MLmodel").read_bytes() == b"retrained"


def test_a_missing_s3_key_is_named(s3: Any, tmp_path: Path) -> None:
    with pytest.raises(ConfigError, match="s3://models/gone: nothing is stored there"):
        fetch("s3://models/gone", tmp_path, "mlflow")


def test_s3_without_its_library_gives_the_install_line() -> None:
    without_s3fs = f"import sys; sys.modules['s3fs'] = None; {FETCH}"

    run = subprocess.run(
        [sys.executable, "-c", without_s3fs, "s3://models/wine", "mlflow"], capture_output=True
    )

    assert b"pip install '.[s3]'" in run.stderr
