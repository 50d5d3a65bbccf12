"""Whisper checkpoints, on the generators' engine."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSpeechSeq2Seq, WhisperFeatureExtractor

from celeriac.errors import ConfigError
from celeriac_workers.kernels.interface import Backend
from celeriac_workers.runtimes.base import Engine, Setup
from celeriac_workers.runtimes.generation.engine import GenerationEngine
from celeriac_workers.runtimes.generation.memory import cache_capacity
from celeriac_workers.runtimes.generation.rehearsal import Rehearsal
from celeriac_workers.runtimes.networks.blocks import Unsupported
from celeriac_workers.runtimes.networks.choice import Backends
from celeriac_workers.runtimes.networks.whisper import Whisper
from celeriac_workers.runtimes.speech.engine import SpeechEngine
from celeriac_workers.runtimes.speech.rules import TokenRules
from celeriac_workers.runtimes.speech.segments import FRAME_S, FRAMES_PER_POSITION
from celeriac_workers.runtimes.speech.settings import Settings
from celeriac_workers.runtimes.speech.transcription import Processor
from celeriac_workers.runtimes.speech.window import WindowJob
from celeriac_workers.runtimes.text.checkpoint import FILES_ONLY, load_checkpoint
from celeriac_workers.runtimes.text.checks import checked_options, number

DEFAULT_MAX_DURATION_S = 24 * 3600
_OTHER_RUNTIME = "Use `runtime: transformers` with `options: {task: automatic-speech-recognition}`."


def load(setup: Setup) -> Engine:
    options = checked_options(setup.options, {"max_duration_s": number(1, 10**8)})
    if (setup.source / "config.json").is_file():
        model_type = AutoConfig.from_pretrained(setup.source, **FILES_ONLY).model_type
        if model_type != "whisper":
            raise ConfigError(f"speech-to-text runs Whisper, not {model_type}. {_OTHER_RUNTIME}")
    checkpoint = load_checkpoint(setup, AutoModelForSpeechSeq2Seq)
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    settings = Settings(model, tokenizer)
    rules = TokenRules(
        model.generation_config, settings.languages.values(), model.config.vocab_size, model.device
    )
    max_duration_s = options.get("max_duration_s", DEFAULT_MAX_DURATION_S)
    processor = Processor(
        _extractor(setup, model.config), tokenizer, settings, rules, max_duration_s
    )

    network = _checked_network(model, setup)
    windows = GenerationEngine(
        network,
        network.forward,
        lambda request, _: WindowJob(request, rules),
        setup.max_batch_size,
        cache_capacity(model.device),
    )
    return SpeechEngine(windows, processor, setup.max_batch_size)


def _extractor(setup: Setup, config: Any) -> Any:
    try:
        extractor = WhisperFeatureExtractor.from_pretrained(setup.source, local_files_only=True)
    except OSError:
        raise ConfigError(
            f"{setup.source} has no feature extractor. Save the model's processor beside it."
        ) from None
    needed = {
        "dither": 0,
        "padding_value": 0,
        "padding_side": "right",
        "feature_size": config.num_mel_bins,
        "hop_length": extractor.sampling_rate * FRAME_S,
        "nb_max_frames": config.max_source_positions * FRAMES_PER_POSITION,
    }
    for name, value in needed.items():
        if (actual := getattr(extractor, name)) != value:
            raise ConfigError(f"Its feature extractor's {name} is {actual}, and must be {value}.")
    return extractor


@torch.inference_mode()
def _checked_network(model: Any, setup: Setup) -> Whisper:
    config, backends = model.config, Backends(model, setup)
    shape = (2, config.max_source_positions, FRAMES_PER_POSITION, config.num_mel_bins)
    features = torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 0.5
    rehearsal = Rehearsal(model, config.vocab_size, list(features))
    expected = rehearsal.on_model()

    def attempt(backend: Backend) -> Whisper:
        network = Whisper(model, backend)
        backends.check(rehearsal.on_network(network, network.forward), expected)
        return network

    try:
        return backends.first_that_works(attempt)
    except Unsupported as reason:
        raise ConfigError(f"speech-to-text can't run it: {reason}. {_OTHER_RUNTIME}") from None
