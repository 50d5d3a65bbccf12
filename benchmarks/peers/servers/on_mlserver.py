import asyncio
import importlib

import mlserver
import uvloop
from mlserver.types import InferenceResponse, ResponseOutput

from benchmarks.peers.servers import HOST, model, settings


class Runtime(mlserver.MLModel):
    async def load(self):
        self.model = model()
        return True

    async def predict(self, payload):
        (input,) = payload.inputs[0].data
        (output,) = self.model([{"input": input}])
        tensor = ResponseOutput(name="output", shape=[1], datatype="BYTES", data=[output])
        return InferenceResponse(model_name=self.name, outputs=[tensor])


async def serve(given):
    server = mlserver.Settings(
        host=HOST,
        http_port=given.port,
        grpc_port=given.spare_port,
        metrics_endpoint=None,
        debug=False,
        gzip_enabled=False,
        # With none, the model runs in the server's own process.
        parallel_workers=given.workers if given.workers > 1 else 0,
    )
    # Workers find the runtime by its module's name, which can't be __main__.
    runtime = importlib.import_module(__spec__.name).Runtime
    await mlserver.MLServer(server).start(
        [mlserver.ModelSettings(name="m", implementation=runtime)]
    )


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(serve(settings()))
