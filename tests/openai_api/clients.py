"""The real `openai` clients, on loopback. The async one is wrapped so that one test drives both."""

import asyncio
import inspect
from contextlib import contextmanager

import openai

KINDS = ["sync", "async"]


@contextmanager
def connect(kind, api, key="none", **options):
    # Strict, so that every answer and event is checked against the client's own types.
    options = {"max_retries": 0, "timeout": 90, "_strict_response_validation": True} | options
    options |= {"base_url": f"{api.url}/v1", "api_key": key}
    if kind == "sync":
        http = openai.DefaultHttpxClient(trust_env=False, verify=False)
        with openai.OpenAI(http_client=http, **options) as client:
            yield client
        return
    http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    with (
        asyncio.Runner() as runner,
        Blocking(openai.AsyncOpenAI(http_client=http, **options), runner.get_loop()) as client,
    ):
        yield client


class Blocking:
    """Runs an async object's calls, iteration and `async with` to their ends. Data is unwrapped."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        return self._settled(getattr(self._target, name))

    def __call__(self, *arguments, **keywords):
        return self._settled(self._target(*arguments, **keywords))

    def __enter__(self):
        return self._settled(self._target.__aenter__())

    def __exit__(self, *details):
        return self._settled(self._target.__aexit__(*details))

    def __iter__(self):
        iterator = aiter(self._target)
        while (item := self._loop.run_until_complete(_next(iterator))) is not None:
            yield item

    def _settled(self, value):
        if inspect.isawaitable(value):
            value = self._loop.run_until_complete(value)
        is_async = callable(value) or type(value).__name__.startswith("Async")
        return Blocking(value, self._loop) if is_async else value


async def _next(iterator):
    return await anext(iterator, None)


def said(content):
    return [{"role": "user", "content": content}]
