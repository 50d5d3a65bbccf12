import os
import sys

import bentoml

from benchmarks.peers.servers import HOST, model, settings

given = settings()


@bentoml.service(
    workers=given.workers,
    traffic={"timeout": 300},
    logging={"access": {"enabled": False}},
    metrics={"enabled": False},
)
class Service:
    def __init__(self):
        self.model = model()

    if given.batch > 1:

        @bentoml.api(batchable=True, max_batch_size=given.batch, max_latency_ms=given.timeout_ms)
        def predict(self, requests: list[dict]) -> list[dict]:
            return self.model(requests)

    else:
        # A plain function would cost each request a hop to a thread.
        @bentoml.api
        async def predict(self, requests: list[dict]) -> list:
            return self.model(requests)


if __name__ == "__main__":
    address = ["--host", HOST, "--port", str(given.port)]
    command = [sys.executable, "-m", "bentoml", "serve", f"{__spec__.name}:Service", *address]
    os.execv(sys.executable, command)
