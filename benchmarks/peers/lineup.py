"""Who runs each workload, with which settings. They are the best found on two cores.

Where the best depends on the CPU, a peer enters more than once, and its fastest entry counts.
"""

from dataclasses import dataclass, field

from benchmarks.peers.trials import TOKENS, ClosedLoop, Overload, Wrk
from benchmarks.workloads import BART, CHAT, FLAN, IRIS, MINILM, SST2, Workload

NAMES = {
    "celeriac": "Celeriac",
    "mosec": "Mosec",
    "celery": "FastAPI with Celery",
    "ctranslate2": "CTranslate2",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO GenAI",
    "llama-server": "llama-server",
}


@dataclass(frozen=True)
class Contender:
    server: str
    variant: str = ""
    settings: dict = field(default_factory=dict)
    """Members of `servers.Settings` or `engines.Settings`, or arguments of `llama_cpp.command`.
    For Celeriac, `durability` or a manifest's keys."""
    is_unranked: bool = False
    """If so, it appears in the full tables, but in no target and not in the headline plot."""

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


def _shedding_mosec(variant, **settings):
    """With its shortest queue. Under overload a queue is always full, so more only adds delay."""
    return _peer("mosec", variant, queue=1, timeout_ms=2000, **settings)


def _engine(server, precision, **settings):
    return Contender(server, precision, {"precision": precision, **settings})


def _ctranslate2(precision, workers, rows):
    """A generator whose workers share out `rows`, which is as many as there are clients."""
    settings = {"precision": precision, "workers": workers, "batch": rows // workers}
    return Contender("ctranslate2", f"{precision}, {workers} worker{'s' * (workers > 1)}", settings)


def _llama_server(precision, flash_attention):
    options = f"-np 16 -c 12288 --cache-ram 0 -fa {flash_attention}"
    settings = {"precision": precision, "options": options}
    return Contender("llama-server", f"{precision}, -fa {flash_attention}", settings)


_CELERIAC = Contender("celeriac")
_FLOAT32 = Contender("celeriac", "float32")
INT16 = Contender("celeriac", "int16", {"dtype": "int16"})
_INT16_TWICE = Contender("celeriac", "int16, 2 replicas", {"dtype": "int16", "replicas": 2})
_ON_DISK = Contender("celeriac", "--durability disk", {"durability": "disk"}, is_unranked=True)
_ENCODER_ENGINES = [
    _engine("onnxruntime", "int8", workers=2),
    _engine("onnxruntime", "float32", workers=2),
    _engine("ctranslate2", "int8", workers=2),
    _engine("ctranslate2", "float32", workers=2),
]
_ENCODER_NOTE = (
    "ONNX Runtime and CTranslate2 run in process. No peer batches here, since padding mixed "
    "lengths costs more than batching saves."
)

CONTESTS = {
    "flan": Contest(
        "flan-t5-small, about 40 tokens in, 8 to 64 out",
        FLAN,
        [ClosedLoop(30)],
        [
            INT16,
            _INT16_TWICE,
            _FLOAT32,
            _ctranslate2("int8", workers=1, rows=30),
            _ctranslate2("int8", workers=2, rows=30),
            _ctranslate2("float32", workers=1, rows=30),
            _ctranslate2("float32", workers=2, rows=30),
            _peer("mosec", batch=16, wait_ms=50),
        ],
        warm_up_clients=30,
        note="CTranslate2 runs in process, and stops each row of a batch at its own length.",
    ),
    "deadline": Contest(
        "flan-t5-small, offered twice Celeriac's capacity",
        FLAN,
        [Overload(deadline_s=2, seconds=10)],
        [
            INT16,
            _shedding_mosec("unbatched"),
            _shedding_mosec("batches of 4", batch=4, wait_ms=100),
            _shedding_mosec("batches of 8", workers=1, batch=8, wait_ms=200),
        ],
        warm_up_clients=30,
        note="Mosec is set to shed load. A refused or late request counts as failed.",
    ),
    "bart": Contest(
        "bart-large-cnn, four beams, 250 to 450 tokens in",
        BART,
        [ClosedLoop(8)],
        [INT16, _ctranslate2("int8", workers=1, rows=8), _ctranslate2("int8", workers=2, rows=8)],
        warm_up_clients=2,
        note="CTranslate2 runs in process.",
    ),
    "sst2": Contest(
        "distilbert SST-2, 8 to 200 tokens",
        SST2,
        [ClosedLoop(32)],
        [INT16, _INT16_TWICE, *_ENCODER_ENGINES],
        warm_up_clients=32,
        note=_ENCODER_NOTE,
    ),
    "minilm": Contest(
        "all-MiniLM-L6-v2, 8 to 200 tokens",
        MINILM,
        [ClosedLoop(32)],
        [INT16, _INT16_TWICE, *_ENCODER_ENGINES],
        warm_up_clients=32,
        note=_ENCODER_NOTE,
    ),
    "chat": Contest(
        "SmolLM2-135M-Instruct, greedy, about 75 tokens in, 32 to 96 out",
        CHAT,
        [ClosedLoop(16, count=32, unit=TOKENS), ClosedLoop(1, count=4, unit=TOKENS)],
        [
            INT16,
            _llama_server("F16", "on"),
            _llama_server("Q8_0", "on"),
            _llama_server("F16", "off"),
            _llama_server("Q8_0", "off"),
            _engine("openvino", "float32"),
            _engine("openvino", "default"),
        ],
        warm_up_clients=8,
        note="OpenVINO runs in process, on the F16 weights. No prompt is sent twice.",
    ),
    "iris": Contest(
        "Logistic regression on iris, one row a request",
        IRIS,
        [Wrk(1), Wrk(10), Wrk(64)],
        [
            _CELERIAC,
            _ON_DISK,
            _peer("mosec", "unbatched"),
            _peer("mosec", "batched", workers=1, batch=32, wait_ms=1),
            _peer("celery"),
        ],
        warm_up_clients=64,
    ),
}
