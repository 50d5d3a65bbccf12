"""Picks the runtime for a Hugging Face model that is served without a manifest."""

import json
from pathlib import Path

from celeriac.errors import ConfigError
from celeriac.manifest import Runtime


def hub_runtime(source: str) -> Runtime:
    from huggingface_hub import hf_hub_download

    repo_id, _, revision = source.partition("@")
    try:
        config = json.loads(
            Path(hf_hub_download(repo_id, "config.json", revision=revision or None)).read_bytes()
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(
            f"{source} is no folder here, and its config.json can't be read from Hugging Face "
            f"(a private or gated model needs HF_TOKEN): {cause}"
        ) from None
    architecture = (config.get("architectures") or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return "text-classification"
    if config.get("is_encoder_decoder"):
        return "seq2seq"
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return "text-generation"
    if architecture.endswith(("Model", "ForMaskedLM")):
        return "embedding"
    raise ConfigError(f"No runtime serves {source} ({architecture}). Wrap it in a celeriac.Model.")
