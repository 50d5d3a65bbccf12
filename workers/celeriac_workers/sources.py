"""Turns a manifest's `source` into files on this machine: a path, a Hub id or a URL."""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from celeriac._adapters import ADAPTER_CONFIG
from celeriac._repository import MANIFEST_FILE
from celeriac._runtime_choice import MODULES
from celeriac.errors import ConfigError

log = logging.getLogger(__name__)

FINGERPRINT_LENGTH = 12
TIMEOUT_S = 15

HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\S+))?")
MODEL_FILE = re.compile(r".*\.(joblib|pickle|pkl|skops|onnx|safetensors|bin|py)")

# Patterns for a Hub repository's files. Of the weights, the first kind that it has is taken.
TORCH_WEIGHTS = (r"model((\.safetensors)?-\d.*)?\.safetensors", r"pytorch_model(-\d.*)?\.bin")
ADAPTER_WEIGHTS = (r"adapter_model\.safetensors", r"adapter_model\.bin")
TORCH_SETTINGS = (
    r"(\w+_(tokenizer|processor)/)?[^/]+\.(json|txt|model|spm|codes|jinja|tiktoken|tokenizer)"
    r"|additional_chat_templates/[^/]+\.jinja"
)
WEIGHTS = {
    "sklearn": (r"[^/]+\.skops", r"[^/]+\.joblib", r"[^/]+\.(pickle|pkl)"),
    "mlflow": (r".+",),
    "onnx": (r"model\.onnx.*", r"onnx/model\.onnx.*", r"[^/]+\.onnx.*"),
}
# How sentence-transformers names a module's folder: 1_Pooling, or 2_Router/query_0_Dense.
MODULE_FOLDER = r"((\w+_)?\d+_[A-Z]\w*/)+"

ADAPTER = "adapter"
"""Stands for the runtime where only an adapter is wanted, without any weights beside it."""
MODULE_RUNTIMES = ("embedding", "rerank", ADAPTER)

# What S3 and HTTP servers change when a file does.
REMOTE_STAMPS = ("ETag", "Last-Modified", "size")


@dataclass(frozen=True)
class Fetched:
    path: Path
    fingerprint: str
    """Changes when the weights do."""


def fetch(source: str, folder: Path, runtime: str) -> Fetched:
    """Find or download `source` for the model whose manifest is in `folder`."""
    scheme, is_url, rest = source.partition("://")
    if is_url and scheme != "file":
        return _fetch_url(source)
    path = folder / Path(unquote(rest) if is_url else source).expanduser()
    if path.exists():
        return Fetched(path.resolve(), fingerprint(path))
    hub_id = HUB_ID.fullmatch(source)
    if hub_id is None or _is_meant_as_path(source, folder, runtime):
        raise ConfigError(f"The source {path} does not exist.")
    return _fetch_from_hub(hub_id["repo"], hub_id["revision"], runtime, path)


def fingerprint(path: Path) -> str:
    """Identify a file or a folder by its files' names, sizes and times, without reading them."""
    stamps = []
    for file in _files(path):
        # The manifest is compared by its keys instead, since a change of canary needs no new load.
        if file != path / MANIFEST_FILE:
            status = file.stat()
            stamps.append((str(file.relative_to(path)), status.st_size, status.st_mtime_ns))
    return _digest(stamps)


def has_full_weights(folder: Path) -> bool:
    pattern = "|".join(TORCH_WEIGHTS)
    return any(re.fullmatch(pattern, file.name) for file in folder.iterdir())


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        # An editor's lock file is a link to nowhere.
        return [path] if path.exists() else []
    return [
        file
        for child in sorted(path.iterdir())
        if child.name != "__pycache__" and not child.name.startswith(".")
        for file in _files(child)
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:FINGERPRINT_LENGTH]


def _is_meant_as_path(source: str, folder: Path, runtime: str) -> bool:
    owner, has_owner, _ = source.partition("/")
    if MODEL_FILE.fullmatch(source):
        return True
    # Only early transformers checkpoints, such as gpt2, have an id without an owner.
    return (folder / owner).is_dir() if has_owner else runtime in (*WEIGHTS, ADAPTER)


def _fetch_from_hub(repo: str, revision: str | None, runtime: str, as_path: Path) -> Fetched:
    from huggingface_hub import hf_hub_download, model_info

    try:
        info = model_info(repo, revision=revision, timeout=TIMEOUT_S)
    except Exception as error:
        cached = _cached_snapshot(repo, revision, runtime)
        if cached is None:
            raise ConfigError(_explain_hub_error(error, repo, revision, as_path)) from error
        log.info("Using the cached copy of %s, as the Hub gave no answer: %s", repo, error)
        return Fetched(cached, cached.name[:FINGERPRINT_LENGTH])

    def download(name: str) -> Path:
        try:
            return Path(hf_hub_download(repo, name, revision=info.sha))
        except Exception as error:
            raise ConfigError(_explain_hub_error(error, repo, revision, as_path)) from error

    listed = [file.rfilename for file in info.siblings or ()]
    has_modules = MODULES in listed and runtime in MODULE_RUNTIMES
    names = needed_files(listed, runtime, _module_paths(download(MODULES)) if has_modules else ())
    if not names and runtime == ADAPTER:
        raise ConfigError(f"{repo} on the Hub is not an adapter in peft's format.")
    if not names:
        raise ConfigError(f"{repo} on the Hub has no weights that the {runtime} runtime can load.")
    paths = [download(name) for name in names]
    # Asking by the revision's name records its commit for offline use. This comes last, so that
    # the name never leads to half a download, and the model is whole even if it fails.
    with suppress(Exception):
        hf_hub_download(repo, names[0], revision=revision)
    snapshot = paths[0].parents[names[0].count("/")]
    return Fetched(snapshot, snapshot.name[:FINGERPRINT_LENGTH])


def _module_paths(file: Path) -> list[str]:
    try:
        return [module["path"] for module in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{file} is no list of modules: {error!r}") from None


def needed_files(names: Sequence[str], runtime: str, module_paths: Sequence[str] = ()) -> list[str]:
    """Those of a Hub repository's files that `runtime` reads, or none if it has no weights."""

    def matching(pattern: str, folder: str = "") -> list[str]:
        return [name for name in names if re.fullmatch(f"{re.escape(folder)}({pattern})", name)]

    def first_kind(patterns: Sequence[str], folder: str = "") -> list[str]:
        return next(filter(None, (matching(pattern, folder) for pattern in patterns)), [])

    if runtime in WEIGHTS:
        weights = first_kind(WEIGHTS[runtime])
        # A pickle imports the classes that it names.
        return weights + matching(r".+\.py") if weights and runtime == "sklearn" else weights
    weights = [] if runtime == ADAPTER else first_kind(TORCH_WEIGHTS)
    if ADAPTER_CONFIG in names:
        weights += first_kind(ADAPTER_WEIGHTS)
    elif runtime == ADAPTER:
        return []
    settings = matching(TORCH_SETTINGS)
    if runtime in MODULE_RUNTIMES:
        folders = {match[0] for name in names if (match := re.match(MODULE_FOLDER, name))}
        for folder in sorted(folders | {f"{path}/" for path in module_paths}):
            settings += matching(TORCH_SETTINGS, folder)
            weights += first_kind(TORCH_WEIGHTS, folder)
    return settings + weights if weights else []


def _cached_snapshot(repo: str, revision: str | None, runtime: str) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        # Without the pattern, the files that we never download would count as missing.
        found = snapshot_download(
            repo, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except (FileNotFoundError, ValueError):
        return None
    snapshot = Path(found)
    names = [file.relative_to(snapshot).as_posix() for file in _files(snapshot)]
    return snapshot if needed_files(names, runtime) else None


def _explain_hub_error(error: Exception, repo: str, revision: str | None, as_path: Path) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on the Hub, and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} on the Hub has no revision {revision!r}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"The source {as_path} does not exist, and the Hub has no model {repo}. "
            "If it is a private one, set HF_TOKEN."
        )
    return f"The source {as_path} does not exist, and the Hub did not deliver {repo}: {error}"


def _fetch_url(url: str) -> Fetched:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    entry = cache / "celeriac" / "sources" / _digest(url)
    storage = _storage(url)
    try:
        entry.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock with its holder, so a killed download blocks nobody.
        with (entry / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            version = _refresh(storage, url, entry)
    except Exception as error:
        raise ConfigError(f"Can't fetch {_without_secrets(url)}: {_reason(error)}") from None
    return Fetched(version / _file_name(url), version.name)


def _storage(url: str) -> Any:
    import fsspec

    scheme = urlsplit(url).scheme
    if scheme in ("http", "https"):
        import aiohttp

        # aiohttp's own limit is on the whole transfer, which large weights would exceed.
        timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_S, sock_read=4 * TIMEOUT_S)
        client = {"timeout": timeout, "trust_env": True}
        # Encoding a signed URL again would break its signature.
        return fsspec.filesystem(scheme, client_kwargs=client, encoded="%" in url)
    if scheme != "s3":
        raise ConfigError(
            f"Can't fetch {_without_secrets(url)}: a URL starts with https://, http://, s3:// "
            "or file://."
        )
    try:
        return fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
    except ImportError as error:
        raise ConfigError(f"{url} needs the S3 library: pip install '.[s3]'") from error


def _refresh(storage: Any, url: str, entry: Path) -> Path:
    """Return the folder of the newest version to be had, and link it as `latest`."""
    latest = entry / "latest"
    try:
        files = _list_remote(storage, url)
    except Exception as error:
        if not latest.exists():
            raise
        log.warning("Using the cached copy of %s: %s", _without_secrets(url), _reason(error))
        return latest.resolve()

    stamps = [(name, *map(info.get, REMOTE_STAMPS)) for name, info in sorted(files.items())]
    version = entry / _digest((entry.name, stamps))
    if not version.exists():
        partial = entry / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        for name, info in files.items():
            _download(storage, info["name"], partial / _file_name(url) / name)
        partial.rename(version)
    if latest.resolve() != version.resolve():
        latest.unlink(missing_ok=True)
        latest.symlink_to(version.name)
    return version.resolve()


def _list_remote(storage: Any, url: str) -> dict[str, dict[str, Any]]:
    """The files at `url` by their path below it, which is empty for a single file."""
    info = storage.info(url)
    if info["type"] == "file":
        return {"": info}
    root = info["name"].rstrip("/")
    files = {
        name.removeprefix(root).lstrip("/"): details
        for name, details in storage.find(url, detail=True).items()
        if not name.endswith("/")  # S3 consoles mark a folder with such an empty object.
    }
    if not files:
        raise FileNotFoundError(url)
    if any(".." in name.split("/") for name in files):
        raise ValueError("one of its keys contains '..', which leads out of the folder")
    return files


def _download(storage: Any, remote: str, target: Path) -> None:
    from fsspec.callbacks import TqdmCallback

    target.parent.mkdir(parents=True, exist_ok=True)
    bar = {"desc": target.name, "unit": "B", "unit_scale": True, "mininterval": 1}
    with TqdmCallback(bar) as progress:
        storage.get_file(remote, str(target), callback=progress)


def _file_name(url: str) -> str:
    return PurePosixPath(unquote(urlsplit(url).path)).name or "model"


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _reason(error: BaseException) -> str:
    import aiohttp

    # fsspec reports every HTTP failure as a missing file, with the real one as its cause.
    cause = error.__cause__ or error
    if isinstance(cause, aiohttp.ClientResponseError):
        return f"the server answered {cause.status} {cause.message}"
    if isinstance(error, FileNotFoundError) and cause is error:
        return "nothing is stored there"
    return str(cause) or type(cause).__name__
