"""Load an embedder or a cross-encoder with sentence-transformers, and refuse an incomplete one."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from celeriac._runtime_choice import MODULES
from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Setup, is_out_of_memory
from celeriac_workers.runtimes.text.adapters import MAX_CAUSE_LENGTH, overlaid
from celeriac_workers.runtimes.text.checkpoint import (
    FILES_ONLY,
    adapter_of,
    check_tokenizer,
    check_weights,
    dtype_of,
)
from celeriac_workers.runtimes.text.sentence_files import check_folder


def load_sentence_model(setup: Setup, model_class: Any) -> Any:
    """`model_class` is `SentenceTransformer` or `CrossEncoder`."""
    adapter = adapter_of(setup)
    if adapter and not (setup.source / "config.json").is_file():
        raise ConfigError(f"An adapter needs a base with a config.json. {setup.source} has none.")
    # A weight of the wrong shape then counts as missing, and is named.
    arguments = {"dtype": dtype_of(setup), "ignore_mismatched_sizes": True}
    with overlaid(setup.source, adapter) as folder, _naming_failures(folder):
        check_folder(folder, model_class.__name__)
        is_plain = model_class is SentenceTransformer and not (folder / MODULES).is_file()
        if is_plain:
            model = _mean_of_tokens(folder, arguments)
        else:
            model = model_class(str(folder), device="cpu", model_kwargs=arguments, **FILES_ONLY)

    for transformer in transformers_of(model):
        if transformer.tokenizer is None:
            raise ConfigError(f"{setup.source} has no tokenizer, so it can't read text.")
        check_tokenizer(transformer.tokenizer, setup.source)
        missing = _missing_weights(transformer)
        if adapter:
            transformer.model = adapter.merge_into(transformer.model)
            missing -= adapter.weight_names
        check_weights(transformer.model, missing, setup.source)
        if is_plain and transformer.config.is_encoder_decoder:
            transformer.model = transformer.model.get_encoder()
        # The library asks for padding even for one text, and a decoder may have no token for it.
        if transformer.tokenizer.pad_token is None:
            transformer.tokenizer.pad_token = transformer.tokenizer.eos_token
    return model.to(setup.device).eval().requires_grad_(False)


def transformers_of(model: Any) -> list[Any]:
    """A router has one for each route, and static embeddings have none."""
    return [module for module in model.modules() if isinstance(module, Transformer)]


def _mean_of_tokens(folder: Path, arguments: dict[str, Any]) -> Any:
    """For a plain transformers checkpoint, which says nothing of how to pool."""
    transformer = Transformer(
        str(folder),
        model_kwargs=arguments | FILES_ONLY,
        processor_kwargs=dict(FILES_ONLY),
        config_kwargs=dict(FILES_ONLY),
        modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        module_output_name="token_embeddings",
    )
    pooling = Pooling(transformer.get_embedding_dimension(), "mean")
    return SentenceTransformer(modules=[transformer, pooling], device="cpu", local_files_only=True)


def _missing_weights(transformer: Any) -> set[str]:
    """The library drops transformers' report of a load, but each weight that was read is marked."""
    weights = transformer.model.named_parameters()
    missing = {name for name, weight in weights if not hasattr(weight, "_is_hf_initialized")}
    outputs = [it["method_output_name"] for it in transformer.modality_config.values()]
    if "pooler_output" in str(outputs):
        return missing
    return {name for name in missing if not name.startswith("pooler.")}


@contextmanager
def _naming_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ConfigError) or is_out_of_memory(error):
            raise
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", MAX_CAUSE_LENGTH)
        raise ConfigError(f"sentence-transformers can't load {folder}. {cause}") from error
