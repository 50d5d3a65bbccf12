"""Put a generator on the fastest path that gives the stock model's logits."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from celeriac_workers.kernels.interface import Backend
from celeriac_workers.kernels.portable import TorchBackend
from celeriac_workers.runtimes.base import Engine, Predictor, Setup, is_out_of_memory
from celeriac_workers.runtimes.generation import graphs, sampler
from celeriac_workers.runtimes.generation.codec import Codec
from celeriac_workers.runtimes.generation.engine import GenerationEngine
from celeriac_workers.runtimes.generation.fallback import StockGenerator
from celeriac_workers.runtimes.generation.memory import cache_capacity
from celeriac_workers.runtimes.generation.rehearsal import Rehearsal
from celeriac_workers.runtimes.generation.text_job import TextJob
from celeriac_workers.runtimes.networks.attention_interface import OwnForward
from celeriac_workers.runtimes.networks.bart import Bart
from celeriac_workers.runtimes.networks.blocks import Unsupported
from celeriac_workers.runtimes.networks.choice import Backends
from celeriac_workers.runtimes.networks.decoder import Decoder, Forward, Network
from celeriac_workers.runtimes.networks.gpt2 import Gpt2
from celeriac_workers.runtimes.networks.llama import Llama
from celeriac_workers.runtimes.networks.stand_ins import replace_linears
from celeriac_workers.runtimes.networks.t5 import T5
from celeriac_workers.runtimes.text.checkpoint import Checkpoint, load_checkpoint

logger = logging.getLogger(__name__)

Family = Callable[[Any, Backend], Network]

ENCODER_DECODERS: dict[str, Family] = {"t5": T5, "bart": Bart, "pegasus": Bart}
DECODERS: dict[str, Family] = {
    "gpt2": Gpt2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), Llama),
}


def load_generator(setup: Setup, model_class: Any) -> Engine | Predictor:
    checkpoint = load_checkpoint(setup, model_class)
    model, codec = checkpoint.model, Codec(checkpoint, setup.options)
    with torch.inference_mode():
        paths = _Paths(checkpoint, setup)
        try:
            network = paths.fastest_network(codec)
        except Unsupported as reason:
            logger.warning(
                "This model runs through transformers' generate, in which a job can't join a "
                "running batch, because %s.",
                reason,
            )
            network = None
        graphed = paths.graphs(network, setup.options.get("cuda_graphs"))
    if network is None:
        return StockGenerator(model, checkpoint.tokenizer, codec)
    new_job = partial(TextJob, codec=codec, device=network.device)
    capacity = cache_capacity(model.device)
    engine = GenerationEngine(
        network, graphed or network.forward, new_job, setup.max_batch_size, capacity
    )
    engine.examples = codec.examples
    return engine


class _Paths:
    def __init__(self, checkpoint: Checkpoint, setup: Setup) -> None:
        self._model = checkpoint.model
        self._backends = Backends(self._model, setup)
        in_both = min(checkpoint.vocabulary_size, checkpoint.output_vocabulary_size)
        self._rehearsal = Rehearsal(self._model, in_both)

    def fastest_network(self, codec: Codec) -> Network:
        """If it raises `Unsupported`, it leaves the model ready for `generate`."""
        model = self._model
        try:
            self._expected = self._rehearsal.on_model()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Unsupported(f"there is no output to check against: {error!r}") from error
        obstacle = _obstacle(model.config.get_text_config(), codec)
        family = (ENCODER_DECODERS if codec.has_encoder else DECODERS).get(model.config.model_type)
        if family and not obstacle:
            try:
                return self._checked(family)
            except Unsupported as reason:
                logger.warning("The fused layers are off, because %s.", reason)

        replace_linears(model, self._backends, self._rehearsal.on_model)
        if obstacle or codec.has_encoder:
            raise Unsupported(obstacle or "it is not a plain T5, BART or Pegasus")
        stock_attention = model.config._attn_implementation
        try:
            return self._checked(OwnForward)
        except Unsupported:
            with suppress(ValueError):  # It was never changed, and this model allows no change.
                model.set_attn_implementation(stock_attention)
            raise

    def graphs(self, network: Network | None, is_wanted: bool | None) -> Forward | None:
        if not is_wanted:
            return None
        # Plain torch's attention and a model's own `forward` may read from the device in mid-step.
        if not (
            isinstance(network, Decoder)
            and network.device.type == "cuda"
            and type(network.backend) is not TorchBackend
        ):
            logger.warning("cuda_graphs is ignored: it needs fused layers, Triton and a GPU.")
            return None
        try:
            self._check(network, graphs.Graphs(network).replay)
        except (RuntimeError, Unsupported) as error:
            if is_out_of_memory(error):
                raise
            graphs.log_fall_back(error)
            return None
        logger.info("Decode steps run as CUDA graphs.")
        return graphs.Graphs(network).forward

    def _checked(self, family: Family) -> Network:
        def attempt(backend: Backend) -> Network:
            network = family(self._model, backend)
            self._check(network, network.forward)
            return network

        return self._backends.first_that_works(attempt)

    def _check(self, network: Network, forward: Forward) -> None:
        self._backends.check(self._rehearsal.on_network(network, forward), self._expected)


def _obstacle(config: Any, codec: Codec) -> str | None:
    """What keeps a model out of the engine, and would not show in a check on a few tokens."""
    if unknown := codec.decodings.own_extras - sampler.SETTINGS:
        return f"its generation_config.json sets {', '.join(sorted(unknown))}"
    if "longrope" in str(getattr(config, "rope_parameters", None)):
        return "its rotary embedding changes with a sequence's length"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention takes positions from transformers' own cache"
    return None
