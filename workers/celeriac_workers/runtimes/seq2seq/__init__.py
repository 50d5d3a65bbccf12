"""Encoder-decoder generators, with continuous batching for T5, BART and Pegasus.

`engine` decides which jobs run, `batch` moves them on by one token, `network` computes the
logits over a `cache`, and `search` picks the tokens that the `rules` allow.
"""

import logging

from transformers import AutoModelForSeq2SeqLM

from celeriac_workers.runtimes.base import Engine, Predictor, Setup
from celeriac_workers.runtimes.seq2seq.batch import Batch, Decode
from celeriac_workers.runtimes.seq2seq.engine import Seq2SeqEngine
from celeriac_workers.runtimes.seq2seq.families import NETWORKS
from celeriac_workers.runtimes.seq2seq.graphs import checked_graphs
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from celeriac_workers.runtimes.text.checks import BOOLEAN
from celeriac_workers.runtimes.text.generator import Generator
from celeriac_workers.runtimes.text.memory import cache_capacity
from celeriac_workers.runtimes.text.prepack import DECODER_ROWS, prepack
from celeriac_workers.runtimes.text.reader import Reader

logger = logging.getLogger(__name__)


def load(setup: Setup) -> Engine | Predictor:
    checkpoint = load_checkpoint(setup, AutoModelForSeq2SeqLM)
    reader = Reader(checkpoint, setup.options, other_options={"cuda_graphs": BOOLEAN})
    generator = Generator(checkpoint, reader)
    model = checkpoint.model
    prepack(model, DECODER_ROWS)

    family = NETWORKS.get(model.config.model_type)
    uses_graphs = setup.options.get("cuda_graphs")
    if uses_graphs and not (family and model.device.type == "cuda"):
        logger.warning("cuda_graphs is ignored: it needs T5, BART or Pegasus, on a GPU.")
        uses_graphs = False
    if family is None:
        return generator

    network = family(model)
    decode: Decode = checked_graphs(network) if uses_graphs else network.decode
    batch = Batch(network, generator.decodings.end_tokens, decode)
    return Seq2SeqEngine(batch, generator, setup.max_batch_size, cache_capacity(model.device))
