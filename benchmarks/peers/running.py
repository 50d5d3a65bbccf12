"""Start a contender, speak its dialect of HTTP, and watch its processes."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

import psutil

from benchmarks import load
from benchmarks.peers import environments, servers
from tests.harness import ROOT, Stack, eventually, free_port

_START_S = 600
_SETTLE_S = 20
_SAMPLE_S = 0.2
_QUIET_CORES = 0.5
_PEER_VARIABLES = {
    "PYTHONPATH": str(ROOT),
    "PYTHONWARNINGS": "ignore",
    "BENTOML_DO_NOT_TRACK": "True",
    "C_FORCE_ROOT": "true",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable = lambda request: request
    output: Callable = lambda answer: answer


_DIALECTS = {
    "mosec": Dialect("/inference"),
    "litserve": Dialect("/predict"),
    "celery": Dialect("/predict"),
    "bentoml": Dialect("/predict", lambda it: {"requests": [it]}, lambda answer: answer[0]),
    "kserve": Dialect(
        "/v1/models/m:predict",
        lambda it: {"instances": [it]},
        lambda answer: answer["predictions"][0],
    ),
    "mlserver": Dialect(
        "/v2/models/m/infer",
        lambda it: {
            "inputs": [{"name": "input", "shape": [1], "datatype": "BYTES", "data": [it["input"]]}]
        },
        lambda answer: answer["outputs"][0]["data"][0],
    ),
}


class Server:
    """A contender that is running."""

    def __init__(self, contender, workload, process, port, dialect):
        self.contender, self.workload = contender, workload
        self.process, self.port, self.dialect = process, port, dialect
        self.outputs = {}
        """Each distinct output that it has given, as JSON, by request number."""

    def post(self, request):
        return load.post(self.dialect.path, self.dialect.body(request))

    def keep_outputs(self, replies):
        for reply in replies:
            if reply.status == 200:
                output = json.dumps(self.dialect.output(reply.json()))
                self.outputs.setdefault(reply.number % len(self.workload.requests), set()).add(
                    output
                )

    @contextmanager
    def turn(self):
        """Idle servers poll, so each is frozen outside its turns. It first catches up on its
        timers, and afterwards finishes the work that the run left behind."""
        self._signal(signal.SIGCONT)
        if self.contender.server == "celeriac":
            # Its leases ran out meanwhile, and it is ready once they are renewed.
            eventually(lambda: self.process.api.model(self.workload.name)["ready"])
        self._await_quiet()
        yield
        self._await_quiet()
        self._signal(signal.SIGSTOP)

    def check_loopback(self):
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                for socket in process.net_connections("inet"):
                    if not socket.raddr and socket.laddr.ip not in (
                        "127.0.0.1",
                        "::ffff:127.0.0.1",
                    ):
                        raise SystemExit(f"{self.contender.label} listens on {socket.laddr}.")

    def _processes(self):
        if self.process.popen.poll() is not None:
            raise SystemExit(f"{self.contender.label} has stopped:\n{self.process.log()[-4000:]}")
        return [psutil.Process(self.process.pid), *self.process.descendants()]

    def _await_quiet(self):
        for _ in range(int(_SETTLE_S / _SAMPLE_S)):
            processes = self._processes()
            before_s = _cpu_s(processes)
            time.sleep(_SAMPLE_S)
            if _cpu_s(processes) - before_s <= _QUIET_CORES * _SAMPLE_S:
                return
        print(f"{self.contender.label} is still busy after {_SETTLE_S} s without load.", flush=True)

    def _signal(self, number):
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextmanager
def started(contender, workload, folder):
    with Stack(folder) as stack:
        start = _start_celeriac if contender.server == "celeriac" else _start_peer
        server = start(contender, workload, stack)
        server.check_loopback()
        yield server


def _start_celeriac(contender, workload, stack):
    manifest = dict(contender.settings)
    durability = manifest.pop("durability", "process")
    workload.add_to(stack, **manifest)
    process = stack.serve("--durability", durability, flower=True)
    workload.await_loaded(process.api)
    process.api.await_ready(workload.name, replicas=manifest.get("replicas", 1))
    dialect = Dialect(workload.predict_path, output=lambda job: job["output"])
    return Server(contender, workload, process, process.api.port, dialect)


def _start_peer(contender, workload, stack):
    settings = servers.Settings(workload.name, free_port(), free_port(), **contender.settings)
    module = f"{servers.__name__}.on_{contender.server}"
    process = stack.start(
        contender.server,
        [environments.python(contender.server), "-m", module],
        **_PEER_VARIABLES,
        **{servers.VARIABLE: json.dumps(asdict(settings))},
        BENTOML_HOME=str(stack.folder / "bentoml"),
        OMP_NUM_THREADS=str(max(1, psutil.cpu_count() // settings.workers)),
    )
    server = Server(contender, workload, process, settings.port, _DIALECTS[contender.server])

    def is_ready():
        server.check_loopback()
        time.sleep(0.5)
        if process.log().count(servers.LOADED) < settings.workers:
            return False
        return load.closed_loop(server.port, lambda _: load.get("/"), 1, count=1)[0].status

    eventually(is_ready, _START_S)
    return server


def _cpu_s(processes):
    total_s = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total_s += sum(process.cpu_times()[:2])
    return total_s
