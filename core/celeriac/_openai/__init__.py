"""OpenAI's API as a pure translation: a body into jobs, and ended jobs into an answer.

The gateway and the keeper both use it, so it knows nothing of HTTP, Redis or SQL:

    call = read_call("/v1/chat/completions", decoded_body)
    submissions = call.submissions(find_model(call.model, cluster.specs))
    answer = call.answer(ended_jobs)

Each step raises a `CeleriacError`, which `status_of` and `envelope` put in OpenAI's terms.
"""

from typing import Any

from celeriac._openai.calls import Call, find_model, read_body
from celeriac._openai.chat import ChatCall
from celeriac._openai.completions import CompletionCall
from celeriac._openai.embeddings import EmbeddingCall
from celeriac._openai.errors import BadField, envelope, status_of, unsupported
from celeriac._openai.responses import ResponseCall

__all__ = ["CALLS", "BadField", "Call", "envelope", "find_model", "read_call", "status_of"]

CALLS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/embeddings": EmbeddingCall,
    "/v1/responses": ResponseCall,
}


def read_call(endpoint: str, body: Any) -> Call:
    """For a line of a batch, which has no connection and no earlier response to go on from."""
    call = read_body(body, CALLS[endpoint])
    for field in ("stream", "background", "previous_response_id"):
        if getattr(call, field, None):
            raise unsupported(field, remedy="It can't be used in a batch.")
    return call
