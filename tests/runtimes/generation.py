"""Drive an engine, and ask transformers what it should have answered."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from celeriac_workers.runtimes import seq2seq, text_generation
from celeriac_workers.runtimes.base import Engine, Params, Request, Result, Setup
from celeriac_workers.runtimes.generation.engine import GenerationEngine

Job = tuple[Any, Params]


def exactly(count: int, **params: Any) -> Params:
    return {"min_new_tokens": count, "max_new_tokens": count, **params}


def has_encoder(folder: Path) -> bool:
    return AutoConfig.from_pretrained(folder).is_encoder_decoder


def load(folder: Path, *arguments: Any, **setup: Any) -> Any:
    runtime = seq2seq if has_encoder(folder) else text_generation
    return runtime.load(Setup(folder, *arguments, **setup))


def rebuilt(engine: Any, slots: int = 1 << 16, max_jobs: int = 8, around: Any = None) -> Engine:
    """A fresh engine on the same network. `around` takes its `forward` and gives another."""
    network = engine._network
    forward = network.forward if around is None else around(network.forward)
    cache_bytes = slots * engine._cache.bytes_per_slot
    return GenerationEngine(network, forward, engine._new_job, max_jobs, cache_bytes)


def codec_of(engine: Any) -> Any:
    return engine._new_job.keywords["codec"]


class Steps(list):
    """For `around`: records each step that reaches the network."""

    def __call__(self, forward):
        return lambda step, cache: self.append(step) or forward(step, cache)

    @property
    def token_counts(self) -> list[int]:
        return [len(step.tokens) for step in self]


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


def outputs(engine: Engine, jobs: Sequence[Job], joins_per_step: int = 2) -> list[Any]:
    return [answer.output for answer in run(engine, jobs, joins_per_step)]


def summary(output: dict[str, Any]) -> tuple[list[str], int]:
    return output.get("texts", [output["text"]]), output["tokens"]


class Stock:
    """Unmodified transformers, given one input at a time."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self._has_encoder = has_encoder(folder)
        model_class = AutoModelForSeq2SeqLM if self._has_encoder else AutoModelForCausalLM
        self.model = model_class.from_pretrained(folder, dtype=torch.float32).to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def tokenize(self, input: Any) -> list[int]:
        if isinstance(input, str):
            return self.tokenizer(input).input_ids
        chat = self.tokenizer.apply_chat_template
        return chat(input["messages"], add_generation_prompt=True, return_dict=True)["input_ids"]

    def call(self, input: Any, params: Params) -> Any:
        ids = torch.tensor([self.tokenize(input)], device=self.model.device)
        settings = {name: value for name, value in params.items() if name != "seed"}
        torch.manual_seed(params.get("seed", 0))
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)

    def generate(self, input: Any, params: Params) -> tuple[list[str], int]:
        """The texts, and the first one's count of new tokens."""
        generated = self.call(input, params)
        texts = self.tokenizer.batch_decode(generated, skip_special_tokens=True)
        start = 1 if self._has_encoder else len(self.tokenize(input))
        prompt = self.tokenizer.decode(generated[0, :start], skip_special_tokens=True)
        new, end = generated[0, start:].tolist(), self.model.generation_config.eos_token_id
        count = new.index(end) + 1 if end in new else len(new)
        return [text.removeprefix(prompt) for text in texts], count


def assert_matches_stock(engine: Engine, stock: Stock, jobs: Sequence[Job]) -> list[Any]:
    answers = run(engine, jobs)
    assert [summary(it.output) for it in answers] == [stock.generate(*job) for job in jobs]
    return answers
