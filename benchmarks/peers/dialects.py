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
    "litserve": Dialect("/predict"),
    "celery": Dialect("/predict"),
    "bentoml": Dialect("/predict", lambda it: {"requests": [it]}, lambda answer: answer[0]),
    "kserve": Dialect(
        "/v1/models/m:predict",
        lambda it: {"instances": [it]},
        lambda answer: answer["predictions"][0],
    ),
    "mlserver": Dialect(
        "/v2/models/m/infer",
        lambda it: {
            "inputs": [{"name": "input", "shape": [1], "datatype": "BYTES", "data": [it["input"]]}]
        },
        lambda answer: answer["outputs"][0]["data"][0],
    ),
    "llama-server": Dialect("/v1/chat/completions", _chat_request, _chat_output),
}
