"""A model under its Hugging Face id. Its own name's routes are in `routes/models.py`."""

from fastapi import APIRouter, Request, Response
from starlette.convertors import StringConvertor, register_url_convertor

from celeriac._openai import find_model
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.status import model_detail


class _HubId(StringConvertor):
    # A GET of a model's own routes stays a 405.
    regex = r"[^/]+/(?!(?:predict|jobs|cancel|pause|resume)$)[^/]+"


register_url_convertor("hub_id", _HubId())
router = APIRouter()


@router.get("/v1/models/{model:hub_id}", include_in_schema=False)
async def get_model_by_hub_id(request: Request, model: str) -> Response:
    cluster = await gateway_of(request).producer.read_cluster()
    return json_response(model_detail(cluster, find_model(model, cluster.specs).name))
