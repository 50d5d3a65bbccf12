"""What the commands that talk to a gateway share: flags, the connection, and safe printing."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import BadParameter, Option, echo

from celeriac.errors import CeleriacError, UnknownModel

if TYPE_CHECKING:
    from celeriac._client.calls import Calls

T = TypeVar("T")

Url = Annotated[
    str | None, Option(help="The gateway. [default: CELERIAC_URL, or http://127.0.0.1:8000]")
]
ApiKey = Annotated[str | None, Option(help="[default: CELERIAC_API_KEY]")]
OnlyModel = Annotated[str | None, Option(help="Only this model's.")]
OnlyCaller = Annotated[str | None, Option(metavar="NAME", help="Only this API key's.")]
Params = Annotated[
    str, Option(metavar="JSON", show_default=False, help="Such as '{\"num_beams\": 4}'.")
]

_LARGEST_PAGE = 1000
# Control characters, those that reorder text or break a line, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def talk(
    url: str | None,
    api_key: str | None,
    work: "Callable[[Calls], Awaitable[T]]",
    retry_s: float = 0,
) -> T:
    import asyncio

    from celeriac._client.calls import Calls

    told: set[str] = set()

    def explain_pause(error: CeleriacError) -> None:
        if error.code not in told:
            told.add(error.code)
            tell(f"{error} Still trying.")

    async def connected() -> T:
        calls = Calls(url, api_key, retry_s)
        calls.connection.on_retry = explain_pause
        try:
            return await work(calls)
        finally:
            await calls.connection.close()

    return asyncio.run(connected())


async def ask(calls: "Calls", method: str, path: str, **query: str) -> dict[str, Any]:
    """One request, never repeated: a person at a wrong URL should hear so at once."""
    from celeriac._client.retries import RetryPolicy

    return await calls.connection.request(method, path, dict, RetryPolicy(0), query=query)


async def ask_pages(
    calls: "Calls", name: str, most: int | None, **query: str
) -> list[dict[str, Any]]:
    """The items of the list at /v1/NAME, over as many pages as it takes."""
    items: list[dict[str, Any]] = []
    cursor = ""
    while cursor is not None and len(items) != most:
        size = str(min(most - len(items), _LARGEST_PAGE) if most else _LARGEST_PAGE)
        page = await ask(calls, "GET", f"/v1/{name}", limit=size, cursor=cursor, **query)
        items, cursor = items + page[name], page["next"]
    return items


async def ask_model(calls: "Calls", method: str, model: str, action: str = "") -> dict[str, Any]:
    """The error for a wrong name lists the right ones."""
    from celeriac._client.calls import model_path

    try:
        return await ask(calls, method, model_path(model) + action)
    except UnknownModel as error:
        names = (await ask(calls, "GET", "/v1/models"))["models"]
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        error.add_note(f"The gateway has: {', '.join(names[:10]) or 'no models'}{more}.")
        raise


async def check_model(calls: "Calls", model: str) -> dict[str, Any]:
    """Gives its status. Fails early on a wrong URL, key or name, and explains an endless wait."""
    status = await ask_model(calls, "GET", model)
    if status.get("paused"):
        tell(f"{model} is paused. Its jobs wait for `celeriac resume {model}`.")
    elif not status["replicas"]:
        tell(f"No worker serves {model} now. Its jobs wait until one does.")
    return status


def read_params(text: str) -> dict[str, Any]:
    import msgspec

    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"It must be a JSON object. {error}", param_hint="--params") from None


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey. The escapes are valid inside JSON."""
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def tell(message: str) -> None:
    echo(printable(message), err=True)


def print_json(document: Any, indent: int = 2) -> None:
    """An indent of 0 gives one line."""
    import msgspec

    text = msgspec.json.format(msgspec.json.encode(document), indent=indent).decode()
    echo("\n".join(map(printable, text.split("\n"))))


def table(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Lines of aligned columns, headed by the rows' keys. Nothing is cut or wrapped."""
    if not rows:
        return []
    cells = [list(rows[0])]
    cells += [["-" if v is None else printable(str(v)) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
