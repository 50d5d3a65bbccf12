"""The example's mock feature store, for load: the same waits at a fraction of aiohttp's CPU.

A real store would not share the cores that are being measured.
"""

import asyncio
import sys

import httptools
import uvloop

_FEATURES = b"[1.288, 1.449, 0.066, -0.765, -1.092, 0.031, -1.022, -1.437]"
_RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
    len(_FEATURES),
    _FEATURES,
)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        wait_s = 60 if url.endswith(b"customer=0") else 0.25
        asyncio.get_running_loop().call_later(wait_s, self.answer)

    def answer(self):
        if not self.transport.is_closing():
            self.transport.write(_RESPONSE)


async def serve(port):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Connection, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
