"""The code that the peers run, each in its own environment, around the same stock model."""

import json
import os
from dataclasses import dataclass
from functools import cache

from benchmarks import stock
from benchmarks.workloads import WORKLOADS

HOST = "127.0.0.1"
LOADED = "The model is loaded."
VARIABLE = "BENCH_PEER"


@dataclass(frozen=True)
class Settings:
    workload: str
    port: int
    redis_port: int
    """Only Celery uses it."""
    workers: int = 2
    batch: int = 1
    wait_ms: int = 0
    queue: int = 1024
    timeout_ms: int = 300_000


@cache
def settings():
    return Settings(**json.loads(os.environ[VARIABLE]))


@cache
def model():
    predict = stock.load(WORKLOADS[settings().workload])
    os.write(1, f"{LOADED}\n".encode())  # Not print, which Celery redirects to its logger.
    return predict
