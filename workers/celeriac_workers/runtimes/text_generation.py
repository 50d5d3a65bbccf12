"""Decoder-only generators."""

from transformers import AutoModelForCausalLM

from celeriac_workers.runtimes.base import Engine, Predictor, Setup
from celeriac_workers.runtimes.generation.loading import load_generator


def load(setup: Setup) -> Engine | Predictor:
    return load_generator(setup, AutoModelForCausalLM)
