"""Takes submissions straight to their routes.

FastAPI's middleware and routing take about 20 times as long, and a plain Starlette route 7 times.
For a small model, either would be a large share of the gateway's work.
"""

import re

from fastapi import FastAPI, Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from celeriac.errors import CeleriacError
from celeriac_api.problems import error_response
from celeriac_api.routes import submit

_SUBMISSION = re.compile(r"/v1/models/(?P<model>[^/]+)/(?P<route>predict|jobs)")
_ROUTES = {"predict": submit.predict, "jobs": submit.submit}


class Shortcut:
    def __init__(self, app: FastAPI) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = scope.get("method") == "POST" and _SUBMISSION.fullmatch(scope["path"])
        if not match:
            await self._app(scope, receive, send)
            return
        scope["app"], scope["path_params"] = self._app, {"model": match["model"]}
        try:
            response = await _ROUTES[match["route"]](Request(scope, receive))
        except CeleriacError as error:
            response = error_response(error.with_traceback(None), scope["path"])
        except ClientDisconnect:
            return
        await response(scope, receive, send)


def route_of(scope: Scope) -> str | None:
    """The path's template, for a request that has been answered."""
    if match := _SUBMISSION.fullmatch(scope["path"]):
        return f"/v1/models/{{model}}/{match['route']}"
    return getattr(scope.get("route"), "path_format", None)
