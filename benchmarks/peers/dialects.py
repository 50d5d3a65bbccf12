"""How each server wants a request, and where its answer holds the output."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable = lambda request: request
    output: Callable = lambda answer: answer


def celeriac(workload):
    return Dialect(workload.predict_path, output=lambda job: job["output"])


def _chat_request(request):
    limit = request["params"]["max_new_tokens"]
    return {"messages": request["input"]["messages"], "max_tokens": limit, "temperature": 0}


def _chat_output(answer):
    text = answer["choices"][0]["message"]["content"]
    return {"text": text, "tokens": answer["usage"]["completion_tokens"]}


ENGINE = Dialect("/run")
PEERS = {
    "mosec": Dialect("/inference"),
    "celery": Dialect("/predict"),
    "llama-server": Dialect("/v1/chat/completions", _chat_request, _chat_output),
}
