"""Who runs each workload, with which settings. They are the best found on two cores."""

from dataclasses import dataclass, field

from benchmarks.peers.trials import Crowd, Flood, Overload
from benchmarks.workloads import BART, FLAN, IRIS, SST2, Workload

NAMES = {
    "celeriac": "Celeriac",
    "mosec": "Mosec",
    "litserve": "LitServe",
    "bentoml": "BentoML",
    "mlserver": "MLServer",
    "kserve": "KServe",
    "celery": "FastAPI with Celery",
}


@dataclass(frozen=True)
class Contender:
    server: str
    variant: str = ""
    settings: dict = field(default_factory=dict)
    """Members of `servers.Settings` for a peer. For Celeriac, `durability` or a manifest's keys."""
    is_apart: bool = False
    """Whether it is shown for what it explains, and counts in no target."""

    @property
    def label(self):
        return ", ".join(filter(None, [NAMES[self.server], self.variant]))


@dataclass(frozen=True)
class Contest:
    title: str
    workload: Workload
    trials: list
    contenders: list
    warm_up_clients: int
    note: str = ""


def _peer(server, variant="", workers=2, **settings):
    return Contender(server, variant, {"workers": workers, **settings})


def _with_prepacked(peer):
    """The peer, and the same on Celeriac's kernels, to tell their share from the scheduler's."""
    settings = peer.settings | {"prepacked": True}
    return [peer, Contender(peer.server, "our prepacked layers", settings, is_apart=True)]


_CELERIAC = Contender("celeriac")
_BFLOAT16 = Contender("celeriac", "bfloat16", {"dtype": "bfloat16"}, is_apart=True)
_TWO_REPLICAS = Contender("celeriac", "2 replicas", {"replicas": 2}, is_apart=True)
_ON_DISK = Contender("celeriac", "--durability disk", {"durability": "disk"}, is_apart=True)
_BATCHERS_ONLY = "Only peers that batch generation well run it: "

CONTESTS = {
    "flan": Contest(
        "flan-t5-small, about 40 tokens in, 8 to 64 out",
        FLAN,
        [Crowd(30)],
        [
            _CELERIAC,
            _TWO_REPLICAS,
            _BFLOAT16,
            *_with_prepacked(_peer("mosec", batch=16, wait_ms=50)),
            _peer("litserve", workers=1, batch=32, wait_ms=50),
            _peer("bentoml", workers=1, batch=32),
        ],
        warm_up_clients=30,
        note=_BATCHERS_ONLY + "Mosec, LitServe and BentoML.",
    ),
    "deadline": Contest(
        "flan-t5-small, offered twice the best peer's capacity",
        FLAN,
        [Overload(deadline_s=2, seconds=10)],
        [
            _CELERIAC,
            *_with_prepacked(_peer("mosec", queue=1, timeout_ms=2000)),
            _peer("litserve", workers=1, batch=8, wait_ms=50, timeout_ms=300),
            _peer("bentoml", workers=1, batch=32, timeout_ms=2000),
        ],
        warm_up_clients=30,
        note="The same peers run it, set to shed load. A refused or late request counts as failed.",
    ),
    "bart": Contest(
        "bart-large-cnn, four beams, 250 to 450 tokens in",
        BART,
        [Crowd(8)],
        [
            _CELERIAC,
            *_with_prepacked(_peer("mosec", batch=4, wait_ms=50)),
            _peer("litserve", workers=1, batch=8, wait_ms=50),
        ],
        warm_up_clients=4,
        note=_BATCHERS_ONLY + "Mosec in two processes, and LitServe in one.",
    ),
    "sst2": Contest(
        "distilbert SST-2, 8 to 200 tokens",
        SST2,
        [Crowd(32)],
        [
            _CELERIAC,
            _BFLOAT16,
            *_with_prepacked(_peer("mosec")),
            *map(_peer, ("litserve", "bentoml", "mlserver", "kserve", "celery")),
        ],
        warm_up_clients=8,
        note="No peer batches here, since padding mixed lengths costs more than batching saves.",
    ),
    "iris": Contest(
        "Logistic regression on iris, one row a request",
        IRIS,
        [Flood(1), Flood(10), Flood(64)],
        [
            _CELERIAC,
            _ON_DISK,
            _peer("mosec", "unbatched"),
            _peer("mosec", "batched", workers=1, batch=32, wait_ms=1),
            _peer("mlserver", workers=1),
            *map(_peer, ("litserve", "bentoml", "kserve", "celery")),
        ],
        warm_up_clients=64,
    ),
}
