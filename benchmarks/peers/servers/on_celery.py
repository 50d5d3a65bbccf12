"""FastAPI in front of Celery, with `delay()` and `get()`."""

import shutil
import subprocess
import sys

import uvicorn
from celery import Celery, signals
from fastapi import FastAPI

from benchmarks.peers.servers import HOST, model, settings

given = settings()
url = f"redis://{HOST}:{given.redis_port}/0"
app = Celery(broker=url, backend=url)
app.conf.worker_proc_alive_timeout = 300
api = FastAPI()


@signals.worker_process_init.connect
def load(**_):
    model()


@app.task(name="infer")
def infer(request):
    return model()([request])[0]


@api.post("/predict")
def predict(request: dict):
    return infer.delay(request).get(timeout=given.timeout_ms / 1000)


if __name__ == "__main__":
    redis = shutil.which("redis-server") or "valkey-server"
    subprocess.Popen([redis, "--bind", HOST, "--port", str(given.redis_port), "--save", ""])
    worker = ["worker", f"--concurrency={given.workers}", "--loglevel=error", "--without-mingle"]
    subprocess.Popen([sys.executable, "-m", "celery", "-A", __spec__.name, *worker])
    uvicorn.run(api, host=HOST, port=given.port, log_level="error", access_log=False)
