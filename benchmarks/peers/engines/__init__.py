"""Inference libraries, each timed inside a process of its own, with no server in its way.

The benchmark posts all of a run's requests at once, and the process answers with their outputs
and the seconds that they took, tokenizing included. `convert` makes each library's files.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from benchmarks.peers.servers import HOST, LOADED, VARIABLE
from benchmarks.workloads import WORKLOADS

NAMES = ("ctranslate2", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Settings:
    workload: str
    port: int
    folder: str
    """Holds the converted model."""
    precision: str
    workers: int = 1
    """Threads that call the library at once. They share its weights."""
    batch: int = 1

    @property
    def threads(self):
        """Of each worker."""
        return int(os.environ["OMP_NUM_THREADS"])

    @property
    def runtime(self):
        return WORKLOADS[self.workload].runtime

    def file(self, name):
        return Path(self.folder) / name


@cache
def settings():
    return Settings(**json.loads(os.environ[VARIABLE]))


def tokenizer():
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(settings().file("tokenizer.json")))
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def in_batches(predict):
    """A `run` for `serve`, in which each idle worker gives `predict` the next batch."""
    size, workers = settings().batch, ThreadPoolExecutor(settings().workers)

    def run(requests, _clients):
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        return [output for outputs in workers.map(predict, batches) for output in outputs]

    return run


def serve(run):
    """`run(requests, clients)` gives the outputs in Celeriac's form."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            given = json.loads(self.rfile.read(int(self.headers["content-length"])))
            started = time.perf_counter()
            outputs = run(given["requests"], given["clients"])
            seconds = time.perf_counter() - started
            body = json.dumps({"seconds": seconds, "outputs": outputs}).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer((HOST, settings().port), Handler)
    print(LOADED, flush=True)
    server.serve_forever()
