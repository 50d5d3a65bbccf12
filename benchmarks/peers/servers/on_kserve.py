import logging
from functools import partialmethod

import kserve
import uvicorn
from kserve.protocol.rest.multiprocess.server import RESTServerProcess

from benchmarks.peers.servers import HOST, model, settings


class Model(kserve.Model):
    def __init__(self):
        super().__init__("m")
        self.ready = True

    def __setstate__(self, state):
        """Each worker gets a pickled copy, and loads its own weights."""
        self.__dict__.update(state)
        self.model = model()
        logging.disable(logging.INFO)

    async def predict(self, payload, headers=None, response_headers=None):
        return {"predictions": self.model(payload["instances"])}


def stay_on_loopback():
    """KServe has no setting for its address."""
    configure = uvicorn.Config.__init__

    def configure_on_loopback(config, app, **options):
        configure(config, app, **options | {"host": HOST, "access_log": False})

    uvicorn.Config.__init__ = configure_on_loopback


if __name__ == "__main__":
    stay_on_loopback()
    # KServe kills a worker that is silent for 5 s, as one is while it loads.
    RESTServerProcess.is_alive = partialmethod(RESTServerProcess.is_alive, timeout=300)
    given = settings()
    server = kserve.ModelServer(
        http_port=given.port, workers=given.workers, enable_grpc=False, enable_latency_logging=False
    )
    server.start([Model()])
