"""OpenAI's pages of files and of batches."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query, Response

from celeriac._openai.calls import Json
from celeriac_api.answers import json_response

After = Annotated[str, Query(pattern=r"^[\w-]{0,64}$", description="The last id of the last page.")]


def list_response(found: Sequence[Json], limit: int) -> Response:
    """`found` has one more than `limit` if there is a next page."""
    data = found[:limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return json_response({"object": "list", "data": data, **ends, "has_more": len(found) > limit})
