"""Reranking, at each of the paths that clients expect it."""

from fastapi import APIRouter, Request, Response

from celeriac._openai.rerank import RerankCall
from celeriac_api.openai import running
from celeriac_api.openai.described import route

router = APIRouter(tags=["OpenAI"])


@router.post(**route("/v2/rerank", RerankCall))
@router.post(**route("/v1/rerank", RerankCall))
@router.post(**route("/rerank", RerankCall))
async def rerank(request: Request) -> Response:
    """Rank documents for a query, best first."""
    call = await running.read_call(request, RerankCall)
    jobs = await running.run(request, call)
    return running.answer(call.answer(jobs), jobs[0])
