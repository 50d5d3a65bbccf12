import litserve

from benchmarks.peers.servers import HOST, model, settings


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = model()

    def predict(self, requests):
        return self.model(requests) if self.max_batch_size > 1 else self.model([requests])[0]


if __name__ == "__main__":
    given = settings()
    server = litserve.LitServer(
        Api(max_batch_size=given.batch, batch_timeout=given.wait_ms / 1000),
        accelerator="cpu",
        workers_per_device=given.workers,
        timeout=given.timeout_ms / 1000,
        fast_queue=True,
    )
    server.run(
        host=HOST,
        port=given.port,
        num_api_servers=given.workers,
        log_level="error",
        generate_client_file=False,
    )
