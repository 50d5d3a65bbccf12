"""LangChain and LiteLLM against real models, with only a base URL changed.

    make check-frameworks

The two bring a hundred packages and their own `openai`, so they have an environment of their own,
and the check is not part of CI. `calls.py` runs there.
"""

import subprocess

import pytest

from tests.harness import ROOT

PYTHON = ROOT / ".venv" / "frameworks" / "bin" / "python"
QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    # LiteLLM then uses its own copies, as it does of tiktoken's files. LangChain needs none.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it reads .env files.
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
}
MODELS = {
    "chat": ("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "embedder": ("embedding", "sentence-transformers/all-MiniLM-L6-v2"),
    "ranker": ("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}


@pytest.mark.parametrize("framework", ["langchain", "litellm"])
def test_a_framework_chats_streams_embeds_and_gets_structured_output(api, shared_stack, framework):
    run = subprocess.run(
        [PYTHON, "-I", ROOT / "tests/frameworks/calls.py", framework, f"{api.url}/v1"],
        cwd=shared_stack.folder,
        env=shared_stack.environment | QUIET,
        capture_output=True,
        text=True,
    )

    print(run.stdout)
    assert run.returncode == 0, run.stderr


@pytest.fixture(scope="module")
def api(shared_stack):
    for name, (runtime, source) in MODELS.items():
        shared_stack.add_model(name, runtime=runtime, source=source, dtype="int16", group="text")
    api = shared_stack.serve().api
    api.await_ready(*MODELS, timeout_s=240)
    return api
