"""The models that benchmarks serve, and seeded requests for them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

OUTPUT = Path(__file__).parent.parent / ".bench"
LEAST_COSINE = 0.9999
"""Two embeddings count as equal from here up."""

_FREE_REQUESTS = 20_000

_WHO = [
    "The city council", "A regional water company", "The transport ministry", "A farmers' union",
    "The harbour authority", "A group of local teachers", "The county hospital", "A steel maker",
    "The university's research office", "An independent review panel", "The fire service",
]  # fmt: skip
_DID = [
    "approved a plan to rebuild", "delayed a decision to close", "asked for more money to repair",
    "published a report on", "opened an inquiry into", "signed a contract to extend",
    "warned of rising costs at", "promised to reopen", "rejected an offer to buy",
]  # fmt: skip
_WHAT = [
    "the old railway bridge", "two primary schools", "the flood barrier on the river",
    "a wind farm off the coast", "the central library", "the northern ring road",
    "a factory that employs 400 people", "the ferry terminal", "three rural clinics",
]  # fmt: skip
_WHY = [
    "after a winter of heavy storms", "despite protests from residents", "on Tuesday evening",
    "because repairs have doubled in price", "following a vote of nine to four",
    "although no date has been set", "as the number of visitors keeps falling",
]  # fmt: skip
_ASPECTS = [
    "The plot", "The lead performance", "The soundtrack", "The final act", "The dialogue",
    "The camera work", "The opening scene", "The villain", "The pacing", "The humour",
]  # fmt: skip
_PRAISE = [
    "is a delight", "kept me gripped to the end", "is warm, sharp and full of life",
    "is better than anything else this year", "left the whole room smiling", "works beautifully",
]  # fmt: skip
_BLAME = [
    "is a mess", "had me checking my watch", "is flat, tired and far too loud",
    "wastes every good idea that it has", "left the whole room cold", "never works",
]  # fmt: skip
_ASKS = [
    "Write a letter to the editor about this.", "Explain what this could mean for local people.",
    "List the arguments for and against.", "Turn this into a short story.",
    "What questions should a reporter ask next?", "Write a speech for the mayor about this.",
]  # fmt: skip
_QUESTIONS = [
    "Summarize this.", "Who is affected?", "Give this a headline.", "Why did this happen?",
    "Is this good news?", "What happens next?",
]  # fmt: skip


@dataclass(frozen=True)
class Workload:
    name: str
    """The model's name in Celeriac."""
    runtime: str
    source: str
    make_requests: Callable
    compared: tuple[str, ...] = ()
    """The members of an output that must be equal, if it is an object."""

    def draw(self, seed):
        """Bodies for Celeriac's `predict`: each has an `input`, and may have `params`.

        Each seed gives other texts of the same lengths, so that no run meets a cached prompt.
        """
        return self.make_requests(self.source, random.Random(seed))

    @cached_property
    def requests(self):
        return self.draw(0)

    @cached_property
    def warm_up_requests(self):
        return self.draw("warm-up")

    def request(self, number):
        return self.requests[number % len(self.requests)]

    @property
    def predict_path(self):
        return f"/v1/models/{self.name}/predict?wait_s=300"

    @property
    def briefly(self):
        """Members that keep a request for warming up short."""
        lengths = {"min_new_tokens": 8, "max_new_tokens": 8}
        return {"params": lengths} if self.runtime == "seq2seq" else {}

    def add_to(self, stack, **manifest):
        """Write the model's manifest, with every other key at its default."""
        if self.runtime == "sklearn":
            _train_iris(Path(self.source))
        stack.add_model(self.name, runtime=self.runtime, source=self.source, **manifest)

    def await_loaded(self, api):
        """Wait for Celeriac to load the model. A job is the quickest to hear of a failure."""
        request = self.warm_up_requests[-1] | self.briefly
        response = api.post(self.predict_path, json=request, timeout=330)
        if response.status_code != 200:
            raise SystemExit(f"Celeriac can't serve {self.source}: {response.text}")

    def essence(self, output):
        """What two servers must agree on."""
        return [output[member] for member in self.compared] if self.compared else output

    def likeness(self, output, expected):
        """To an expected essence: the cosine of embeddings, and otherwise 1 if equal or 0."""
        if self.runtime == "embedding":
            dot = sum(a * b for a, b in zip(output, expected, strict=True))
            return dot / (math.hypot(*output) * math.hypot(*expected))
        return float(self.essence(output) == expected)


def _prompts(source, rng):
    # Left alone, so small a model stops within a few tokens, so each length is forced.
    texts = _texts(source, _spaced(32, 48, 150, rng), lambda: "Summarize: " + _news(rng, 4))
    return [
        {"input": text, "params": {"min_new_tokens": length, "max_new_tokens": length}}
        for text, length in zip(texts, _spaced(8, 64, 150, rng), strict=True)
    ]


def _articles(source, rng):
    # The checkpoint's own settings apply: four beams, and 56 to 142 tokens out.
    texts = _texts(source, _spaced(250, 450, 8, rng), lambda: _news(rng, 40))
    return [{"input": text} for text in texts]


def _reviews(source, rng):
    texts = _texts(source, _spaced(8, 200, 128, rng), lambda: _review(rng, 40))
    return [{"input": text} for text in texts]


def _passages(source, rng):
    texts = _texts(source, _spaced(8, 200, 384, rng), lambda: _news(rng, 16))
    return [{"input": text} for text in texts]


def _searches(source, rng):
    def search():
        documents = _texts(source, _spaced(20, 160, 32, rng), lambda: _news(rng, 12))
        return {"query": f"Who {rng.choice(_DID)} {rng.choice(_WHAT)}?", "documents": documents}

    return [{"input": search()} for _ in range(16)]


def _chats(_source, rng):
    # The chat template adds its own system prompt, which is the prefix that all of them share.
    return [
        {
            "input": {
                "messages": [{"role": "user", "content": f"{_news(rng, 2)} {rng.choice(_ASKS)}"}]
            },
            "params": {"max_new_tokens": limit},
        }
        for limit in _spaced(32, 96, 40, rng)
    ]


def _free_summaries(_source, rng):
    return [{"input": "Summarize: " + _news(rng, rng.randint(1, 6))} for _ in range(_FREE_REQUESTS)]


def _free_chats(_source, rng):
    def content():
        return f"{_news(rng, rng.randint(1, 6))} {rng.choice(_QUESTIONS)}"

    return [
        {"input": {"messages": [{"role": "user", "content": content()}]}}
        for _ in range(_FREE_REQUESTS)
    ]


def _flowers(_source, rng):
    from sklearn.datasets import load_iris

    return [{"input": [row]} for row in rng.sample(load_iris().data.tolist(), 150)]


def _news(rng, sentences):
    parts = (_WHO, _DID, _WHAT, _WHY)
    return " ".join(" ".join(map(rng.choice, parts)) + "." for _ in range(sentences))


def _review(rng, sentences):
    liking = rng.random()
    verdicts = (rng.choice(_PRAISE if rng.random() < liking else _BLAME) for _ in range(sentences))
    return " ".join(f"{rng.choice(_ASPECTS)} {verdict}." for verdict in verdicts)


def _spaced(low, high, count, rng):
    """Evenly spaced and shuffled, so that a short run still holds the whole range."""
    return rng.sample([low + round(i * (high - low) / (count - 1)) for i in range(count)], count)


def _texts(source, lengths, write):
    """Texts from `write`, each cut to one of `lengths` in tokens, special ones included."""
    tokenizer, texts = _tokenizer(source), []
    for length in lengths:
        text = write()
        tokens = tokenizer(text, truncation=True, max_length=length, return_offsets_mapping=True)
        texts.append(text[: max(end for _, end in tokens["offset_mapping"])])
    return texts


@cache
def _tokenizer(source):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(source)


def _train_iris(file):
    import joblib
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    file.parent.mkdir(parents=True, exist_ok=True)
    joblib.dump(LogisticRegression(max_iter=1000).fit(*load_iris(return_X_y=True)), file)


FLAN = Workload("flan", "seq2seq", "google/flan-t5-small", _prompts, ("text", "tokens"))
BART = Workload("bart", "seq2seq", "facebook/bart-large-cnn", _articles, ("text", "tokens"))
SST2 = Workload(
    "sst2",
    "text-classification",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    _reviews,
    ("label",),
)
MINILM = Workload("minilm", "embedding", "sentence-transformers/all-MiniLM-L6-v2", _passages)
CHAT = Workload("chat", "text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", _chats, ("text",))
FREE_FLAN = Workload("flan", "seq2seq", FLAN.source, _free_summaries)
FREE_CHAT = Workload("chat", "text-generation", CHAT.source, _free_chats)
"""In these two the model ends each answer itself."""
MARCO = Workload("marco", "rerank", "cross-encoder/ms-marco-MiniLM-L6-v2", _searches)
IRIS = Workload("iris", "sklearn", str(OUTPUT / "iris" / "model.joblib"), _flowers)
WORKLOADS = {workload.name: workload for workload in (FLAN, BART, SST2, MINILM, CHAT, IRIS)}
