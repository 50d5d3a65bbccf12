"""Encoder-decoder generators."""

from transformers import AutoModelForSeq2SeqLM

from celeriac_workers.runtimes.base import Engine, Predictor, Setup
from celeriac_workers.runtimes.generation.loading import load_generator


def load(setup: Setup) -> Engine | Predictor:
    return load_generator(setup, AutoModelForSeq2SeqLM)
