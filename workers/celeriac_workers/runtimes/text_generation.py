"""Decoder-only generators, through batched `generate`."""

from transformers import AutoModelForCausalLM

from celeriac_workers.runtimes.base import Predictor, Setup
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from celeriac_workers.runtimes.text.generator import Generator
from celeriac_workers.runtimes.text.prepack import DECODER_ROWS, prepack
from celeriac_workers.runtimes.text.reader import Reader


def load(setup: Setup) -> Predictor:
    checkpoint = load_checkpoint(setup, AutoModelForCausalLM)
    # The model continues the end of a prompt, so that is the part to keep.
    checkpoint.tokenizer.truncation_side = "left"
    generator = Generator(checkpoint, Reader(checkpoint, setup.options))
    prepack(checkpoint.model, DECODER_ROWS)
    return generator
