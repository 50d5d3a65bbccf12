"""Encoder-decoder generators, with continuous batching for T5, BART and Pegasus.

`engine` decides which jobs run, `batch` moves them on by one token, `network` computes the
logits over a `cache`, and `search` picks the tokens that the `rules` allow.
"""

from transformers import AutoModelForSeq2SeqLM

from celeriac_workers.runtimes.base import Engine, Predictor, Setup
from celeriac_workers.runtimes.seq2seq.engine import Seq2SeqEngine
from celeriac_workers.runtimes.seq2seq.families import NETWORKS
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from celeriac_workers.runtimes.text.generator import Generator
from celeriac_workers.runtimes.text.memory import cache_capacity
from celeriac_workers.runtimes.text.prepack import DECODER_ROWS, prepack
from celeriac_workers.runtimes.text.reader import Reader


def load(setup: Setup) -> Engine | Predictor:
    checkpoint = load_checkpoint(setup, AutoModelForSeq2SeqLM)
    generator = Generator(checkpoint, Reader(checkpoint, setup.options))
    model = checkpoint.model
    prepack(model, DECODER_ROWS)
    if model.config.model_type not in NETWORKS:
        return generator
    network = NETWORKS[model.config.model_type](model)
    return Seq2SeqEngine(network, generator, setup.max_batch_size, cache_capacity(model.device))
