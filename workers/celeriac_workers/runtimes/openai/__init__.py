"""A model that another server runs behind OpenAI's API, such as vLLM, SGLang or llama.cpp."""

import os
import re

from celeriac._manifest import Manifest, UpstreamOptions
from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Engine
from celeriac_workers.runtimes.openai.embedding import Embedding
from celeriac_workers.runtimes.openai.engine import UpstreamEngine
from celeriac_workers.runtimes.openai.generation import Generation
from celeriac_workers.runtimes.openai.upstream import Upstream


def load(manifest: Manifest) -> Engine:
    """It asks nothing of the upstream: a failed load would fail the jobs that should wait."""
    options = UpstreamOptions.model_validate(manifest.options)
    upstream = Upstream(manifest.source.rstrip("/"), _api_key(options.api_key_env), options.model)
    kind = Embedding if options.task == "embedding" else Generation
    return UpstreamEngine(upstream, kind, manifest.batch.max_size)


def _api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    # Not even the variable's name is quoted, since the key may have been written in its place.
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError("The variable that options.api_key_env names has no key in this worker.")
    return key
