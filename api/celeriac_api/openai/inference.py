"""Chat completions, completions, embeddings and reranking."""

from fastapi import APIRouter, Request, Response

from celeriac._openai.calls import Call
from celeriac._openai.chat import ChatCall
from celeriac._openai.completions import CompletionCall
from celeriac._openai.embeddings import EmbeddingCall
from celeriac._openai.generation import ChoicesCall
from celeriac._openai.rerank import RerankCall
from celeriac_api.gateway import gateway_of
from celeriac_api.openai import running
from celeriac_api.openai.chunks import chunks
from celeriac_api.openai.described import route

router = APIRouter(tags=["OpenAI"])


@router.post(**route("/v1/chat/completions", ChatCall, streams=True))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation."""
    return await _generate(request, await running.read_call(request, ChatCall))


@router.post(**route("/v1/completions", CompletionCall, streams=True))
async def create_completion(request: Request) -> Response:
    """Continue prompts, or run them through a `seq2seq` model."""
    return await _generate(request, await running.read_call(request, CompletionCall))


@router.post(**route("/v1/embeddings", EmbeddingCall))
async def create_embeddings(request: Request) -> Response:
    """Embed texts."""
    return await _answer(request, await running.read_call(request, EmbeddingCall))


@router.post(**route("/v2/rerank", RerankCall))
@router.post(**route("/v1/rerank", RerankCall))
@router.post(**route("/rerank", RerankCall))
async def rerank(request: Request) -> Response:
    """Rank documents for a query, best first."""
    return await _answer(request, await running.read_call(request, RerankCall))


async def _generate(request: Request, call: ChoicesCall) -> Response:
    if not call.stream:
        return await _answer(request, call)
    gateway = gateway_of(request)
    jobs = await running.submit_all(request, await running.submissions_of(request, call))
    return await running.stream(gateway, jobs, chunks(gateway, call, jobs))


async def _answer(request: Request, call: Call) -> Response:
    jobs = await running.run(request, call)
    return running.answer(call.answer(jobs), jobs[0])
