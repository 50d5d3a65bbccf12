"""Drive an engine, and ask transformers what it should have answered."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from celeriac_workers.runtimes.base import Engine, Params, Request, Result, Setup
from celeriac_workers.runtimes.seq2seq.batch import Batch
from celeriac_workers.runtimes.seq2seq.engine import Seq2SeqEngine
from celeriac_workers.runtimes.seq2seq.families import NETWORKS
from celeriac_workers.runtimes.text.checkpoint import load_checkpoint
from celeriac_workers.runtimes.text.generator import Generator
from celeriac_workers.runtimes.text.reader import Reader

Job = tuple[Any, Params]


def exactly(count: int, **params: Any) -> Params:
    return {"min_new_tokens": count, "max_new_tokens": count, **params}


def assemble(
    folder: Path,
    budget_bytes: int = 1 << 30,
    max_jobs: int = 8,
    decoder: Any = lambda network: network.decode,
) -> tuple[Engine, Any]:
    """An engine, and its model with the stock layers."""
    checkpoint = load_checkpoint(Setup(folder), AutoModelForSeq2SeqLM)
    generator = Generator(checkpoint, Reader(checkpoint, {}))
    network = NETWORKS[checkpoint.model.config.model_type](checkpoint.model)
    batch = Batch(network, generator.decodings.end_tokens, decoder(network))
    return Seq2SeqEngine(batch, generator, max_jobs, budget_bytes), checkpoint.model


def requests(jobs: Sequence[Job]) -> list[Request]:
    """Their ids are "0", "1" and so on."""
    return [Request(str(index), *job) for index, job in enumerate(jobs)]


def drain(engine: Engine) -> dict[str, Result]:
    results = []
    while len(engine):
        results += engine.step()
    return {result.id: result for result in results}


def run(engine: Engine, jobs: Sequence[Job], joins_per_step: int = 2) -> list[Any]:
    """Each job's result. They join a few at a time, while earlier ones are being decoded."""
    queue, results = requests(jobs), []
    while queue or len(engine):
        count = min(engine.room(), joins_per_step)
        results += engine.join(queue[:count])
        del queue[:count]
        results += engine.step()
    assert sorted(int(result.id) for result in results) == list(range(len(jobs)))
    return sorted(results, key=lambda result: int(result.id))


def summary(output: dict[str, Any]) -> tuple[list[str], int]:
    return output.get("texts", [output["text"]]), output["tokens"]


class Stock:
    """Unmodified transformers, given one input at a time."""

    def __init__(
        self, folder: Path, model_class: Any = AutoModelForSeq2SeqLM, device: str = "cpu"
    ) -> None:
        self.model = model_class.from_pretrained(folder, dtype=torch.float32).to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def generate(self, text: str, params: Params) -> tuple[list[str], int]:
        """The texts, and the first one's count of new tokens."""
        ids = self.tokenizer(text, return_tensors="pt").input_ids.to(self.model.device)
        settings = {name: value for name, value in params.items() if name != "seed"}
        torch.manual_seed(params.get("seed", 0))
        generated = self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        new = generated[:, 1 if self.model.config.is_encoder_decoder else ids.shape[1] :].tolist()
        end = self.model.generation_config.eos_token_id
        count = new[0].index(end) + 1 if end in new[0] else len(new[0])
        return self.tokenizer.batch_decode(new, skip_special_tokens=True), count


def assert_matches_stock(engine: Engine, stock: Stock, jobs: Sequence[Job]) -> list[Any]:
    answers = run(engine, jobs)
    assert [summary(it.output) for it in answers] == [stock.generate(*job) for job in jobs]
    return answers
