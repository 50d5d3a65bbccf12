"""The `transformers` runtime: any task that has a pipeline. Read `predictor.py` first."""

import pkgutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    AutoImageProcessor,
    AutoProcessor,
    AutoVideoProcessor,
    ProcessorMixin,
)
from transformers.pipelines import SUPPORTED_TASKS, TASK_ALIASES

from celeriac._adapters import read_config
from celeriac.errors import ConfigError
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.text.checkpoint import (
    FILES_ONLY,
    adapter_of,
    check_tokenizer,
    load_model,
    load_tokenizer,
)
from celeriac_workers.runtimes.text.checks import Check, checked_options, integer, number
from celeriac_workers.runtimes.transformers.media import Limits
from celeriac_workers.runtimes.transformers.predictor import PipelinePredictor
from celeriac_workers.runtimes.transformers.stages import Deferring
from celeriac_workers.runtimes.transformers.tasks import TASKS

STOCK_TASKS: dict[str, Any] = SUPPORTED_TASKS
MAX_DURATION_S = 120
TASK = Check(f"one of {', '.join(TASKS)}", lambda name: name in (*TASKS, *TASK_ALIASES))
OPTIONS = {"task": TASK, "max_pixels": integer(1, 170_000_000), "max_duration_s": number(1, 86400)}
PROCESSORS: dict[str, Any] = {
    "image_processor": AutoImageProcessor,
    "video_processor": AutoVideoProcessor,
    "feature_extractor": AutoFeatureExtractor,
    "processor": AutoProcessor,
}


def load(setup: Setup) -> PipelinePredictor:
    options = checked_options(setup.options, OPTIONS)
    if "task" not in options:
        raise ConfigError(f"The transformers runtime needs options.task, {TASK.expected}.")
    task = TASK_ALIASES.get(options["task"], options["task"])
    stock = pkgutil.resolve_name(STOCK_TASKS[task]["impl"])
    model = _load_model(setup, task)
    # transformers' own `pipeline` would accept random weights and a made-up tokenizer.
    pipe = type(stock.__name__, (Deferring, stock), {})(
        model=model, task=task, device=torch.device(setup.device), **_parts(setup, stock, model)
    )
    limits = Limits(
        options.get("max_pixels", TASKS[task].max_pixels),
        options.get("max_duration_s", MAX_DURATION_S),
    )
    return PipelinePredictor(pipe, _with_windows(limits, pipe), setup.max_batch_size)


def _load_model(setup: Setup, task: str) -> Any:
    config = _read_config(setup, task)
    candidates = STOCK_TASKS[task]["pt"]
    model_class = next((it for it in candidates if type(config) in it._model_mapping), None)
    if model_class is None:
        raise ConfigError(f"transformers has no {config.model_type} model for {task}.")

    def load_with(**settings: Any) -> Any:
        from_pretrained = partial(model_class.from_pretrained, **settings)
        return load_model(setup, SimpleNamespace(from_pretrained=from_pretrained))

    try:
        return load_model(setup, model_class)
    except ConfigError as error:
        # Many checkpoints lack these two parts, so the model is built without them.
        if "masked_spec_embed" in str(error):  # Only training uses it.
            return load_with(mask_time_prob=0.0, mask_feature_prob=0.0)
        if "pooler." in str(error) and task.endswith("feature-extraction"):
            with suppress(TypeError):
                return load_with(add_pooling_layer=False)
        raise


def _read_config(setup: Setup, task: str) -> Any:
    if task in read_config(setup.source / "config.json").get("custom_pipelines", ()):
        raise ConfigError(f"{setup.source} has its own code for {task}, which is never run.")
    try:
        return AutoConfig.from_pretrained(setup.source, **FILES_ONLY)
    except ValueError as error:
        raise ConfigError(f"{setup.source} needs code that transformers lacks. {error}") from error


def _parts(setup: Setup, stock: Any, model: Any) -> dict[str, Any]:
    """A pipeline's class says whether it needs each: True, False, or None for "if it is there"."""
    parts = {}
    for name in ("tokenizer", *PROCESSORS):
        is_needed = getattr(stock, f"_load_{name}")
        try:
            if is_needed is not False:
                parts[name] = _load_part(setup, name, model)
        except ConfigError:
            if is_needed:
                raise
    return parts


def _load_part(setup: Setup, name: str, model: Any) -> Any:
    if name == "tokenizer":
        adapter = adapter_of(setup)
        has_own = adapter and adapter.has_tokenizer
        return load_tokenizer(adapter.folder if adapter and has_own else setup.source, model.config)
    problem = f"The {name.replace('_', ' ')} in {setup.source} can't be loaded"
    try:
        part = PROCESSORS[name].from_pretrained(setup.source, **FILES_ONLY)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise ConfigError(f"{problem}. Save it beside the model. {error!s:.400}") from error
    if name == "feature_extractor":
        settings, _ = part.get_feature_extractor_dict(setup.source, local_files_only=True)
        if str(settings.get("processor_class")).endswith("WithLM"):
            raise ConfigError(
                f"{setup.source} decodes with an n-gram model, which isn't supported."
            )
    if name == "processor":
        # Without the processor's files, AutoProcessor settles for a tokenizer.
        if not isinstance(part, ProcessorMixin):
            raise ConfigError(f"{problem}. Save it beside the model.")
        if tokenizer := getattr(part, "tokenizer", None):
            check_tokenizer(tokenizer, setup.source)
    return part


def _with_windows(limits: Limits, pipe: Any) -> Limits:
    """Add how much of a recording or a video the model takes in, if its pipeline drops the rest."""
    if pipe.task == "video-classification" and pipe.video_processor is None:
        return replace(limits, window_frames=pipe.model.config.num_frames)
    extractor = pipe.feature_extractor
    rate = getattr(extractor, "sampling_rate", None)
    window = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
    if rate and pipe.model.config.model_type == "audio-spectrogram-transformer":
        window = extractor.max_length * rate // 100  # Its frames are 10 ms apart.
    is_long_form = pipe.task == "automatic-speech-recognition"
    return replace(limits, sampling_rate=rate, window_samples=None if is_long_form else window)
