"""What each API key has used."""

import asyncio
from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from celeriac._sql.usage import UsagePage
from celeriac_api import openapi
from celeriac_api.access import caller_of
from celeriac_api.answers import json_response
from celeriac_api.gateway import gateway_of
from celeriac_api.routes.jobs import OPTIONAL_NAME

router = APIRouter(tags=["monitoring"])


class UsageFilter(BaseModel, extra="forbid"):
    model: str = Field("", pattern=OPTIONAL_NAME)
    caller: str = Field("", pattern=OPTIONAL_NAME, description="Others' need an admin key.")
    since: date | None = Field(None, description="The first day, in UTC.")
    until: date | None = Field(None, description="The last day.")
    cursor: str = ""
    limit: int = Field(1000, ge=1, le=10_000)


@router.get(
    "/v1/usage",
    responses={
        200: openapi.answer(UsagePage, "A row for each day, key and model."),
        **openapi.errors("invalid_request", "forbidden"),
    },
)
async def get_usage(request: Request, only: Annotated[UsageFilter, Query()]) -> Response:
    """Sum up ended jobs, their tokens and their run time, oldest day first. A key sees its own."""
    caller, table = caller_of(request).narrow_to(only.caller), gateway_of(request).usage
    days = (only.since or date.min, only.until or date.max)
    return json_response(
        await asyncio.to_thread(table.page, only.model, caller, days, only.cursor, only.limit)
    )
