import os

import mosec
import msgspec

from benchmarks.peers.servers import HOST, model, settings


class Unbatched(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.predict = model()

    def deserialize(self, data):
        return msgspec.json.decode(data)

    def serialize(self, data):
        return msgspec.json.encode(data)

    def forward(self, request):
        return self.predict([request])[0]


class Batched(Unbatched):
    def forward(self, requests):
        return self.predict(requests)


if __name__ == "__main__":
    given = settings()
    os.environ.update(
        MOSEC_ADDRESS=HOST,
        MOSEC_PORT=str(given.port),
        MOSEC_CAPACITY=str(given.queue),
        MOSEC_TIMEOUT=str(given.timeout_ms),
        MOSEC_LOG_LEVEL="error",
    )
    server = mosec.Server()
    server.append_worker(
        Batched if given.batch > 1 else Unbatched,
        num=given.workers,
        max_batch_size=given.batch,
        max_wait_time=given.wait_ms,
    )
    server.run()
