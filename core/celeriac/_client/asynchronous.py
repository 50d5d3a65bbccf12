"""The client for asyncio."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

from celeriac._client.calls import Calls, Params, warned_output
from celeriac._client.files import FileReference
from celeriac._client.shared import CONCURRENCY, RETRY_S, JobView, mapped, mapper, new_stream
from celeriac._client.stream import OnQueued, Stream
from celeriac._client.window import in_order
from celeriac._jobs import Priority


class AsyncJob(JobView):
    """`Job`, for asyncio."""

    async def result(self, timeout_s: float | None = None) -> Any:
        return warned_output(await self._wait(timeout_s))

    def stream(
        self, timeout_s: float | None = None, *, on_queued: OnQueued = None
    ) -> AsyncGenerator[str, None]:
        return _texts(self._stream(timeout_s), on_queued)

    async def refresh(self) -> None:
        await self._refresh()

    async def cancel(self) -> bool:
        return await self._cancel()


class AsyncClient:
    """`Client`, for asyncio. Use it in `async with`, or await `close`."""

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_s: float = RETRY_S
    ) -> None:
        self._calls = Calls(url, api_key, retry_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._calls.connection.close()

    async def predict(
        self,
        model: str,
        input: Any,
        params: Params = None,
        *,
        priority: Priority | None = None,
        deadline_s: float | None = None,
        timeout_s: float | None = None,
    ) -> Any:
        return warned_output(
            await self._calls.run(model, input, params, priority, deadline_s, timeout_s)
        )

    def stream(
        self,
        model: str,
        input: Any,
        params: Params = None,
        *,
        priority: Priority | None = None,
        deadline_s: float | None = None,
        timeout_s: float | None = None,
        on_queued: OnQueued = None,
    ) -> AsyncGenerator[str, None]:
        stream = new_stream(self._calls, model, input, params, priority, deadline_s, timeout_s)
        return _texts(stream, on_queued)

    async def submit(
        self,
        model: str,
        input: Any,
        params: Params = None,
        *,
        priority: Priority | None = None,
        deadline_s: float | None = None,
        webhook: str | None = None,
        idempotency_key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncJob:
        document = await self._calls.submit(
            model, input, params, priority, deadline_s, webhook, idempotency_key, metadata=metadata
        )
        return AsyncJob(self._calls, document)

    async def job(self, job_id: str) -> AsyncJob:
        return AsyncJob(self._calls, await self._calls.get(job_id))

    async def upload(self, path: str | Path) -> FileReference:
        return await self._calls.upload(Path(path))

    async def download(self, file: FileReference | str, path: str | Path) -> Path:
        return await self._calls.download(file, Path(path))

    def map(
        self,
        model: str,
        inputs: Iterable[Any] | AsyncIterable[Any],
        params: Params = None,
        *,
        priority: Priority | None = None,
        concurrency: int = CONCURRENCY,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Any, None]:
        predict = mapper(self._calls, model, inputs, params, priority, return_exceptions)
        return _outputs(in_order(predict, inputs, concurrency))


async def _outputs(results: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(results):
        async for result in results:
            yield mapped(result)


async def _texts(stream: Stream, on_queued: OnQueued) -> AsyncGenerator[str, None]:
    try:
        while not stream.is_done:
            if text := stream.text_of(await stream.next(), on_queued):
                yield text
    finally:
        await stream.close()
