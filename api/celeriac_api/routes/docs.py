"""Swagger UI, with its assets from an installed package, so that it needs no internet."""

from importlib.resources import files

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, RedirectResponse, Response

_SCRIPT, _STYLE, _ICON = "swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"
PATHS = ("/", "/docs", *(f"/docs/{name}" for name in (_SCRIPT, _STYLE, _ICON)))

router = APIRouter(include_in_schema=False)


# The links are relative, so that they also hold behind a proxy that adds a prefix.
@router.get("/")
async def root() -> Response:
    return RedirectResponse("docs")


@router.get("/docs")
async def page() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Celeriac API",
        swagger_js_url=f"docs/{_SCRIPT}",
        swagger_css_url=f"docs/{_STYLE}",
        swagger_favicon_url=f"docs/{_ICON}",
        swagger_ui_parameters={"defaultModelsExpandDepth": 0},
    )


def _serve(name: str) -> None:
    @router.get(f"/docs/{name}")
    async def asset() -> Response:
        return FileResponse(str(files("fastapi_swagger.resources") / name))


for _name in (_SCRIPT, _STYLE, _ICON):
    _serve(_name)
