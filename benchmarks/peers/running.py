"""Send requests to a contender that is running, and watch its processes."""

import json
import signal
import time
from contextlib import contextmanager, suppress

import psutil

from benchmarks import load
from benchmarks.processes import cpu_s, signal_all, tree
from tests.harness import eventually

_SETTLE_S = 20
_SAMPLE_S = 0.2
_QUIET_CORES = 0.5


class Server:
    """A contender that takes its requests through HTTP."""

    has_latencies = True

    def __init__(self, contender, workload, process, port, dialect):
        self.contender, self.workload = contender, workload
        self.process, self.port, self.dialect = process, port, dialect
        self.outputs = {}
        """Each distinct output that it has given, as JSON, by its request's JSON."""

    def post(self, request):
        return load.post(self.dialect.path, self.dialect.body(request))

    def closed_loop(self, requests, clients):
        posts = list(map(self.post, requests))
        return load.closed_loop(self.port, posts.__getitem__, clients, count=len(posts))

    def keep_outputs(self, requests, replies):
        """Gives the outputs of the requests that succeeded."""
        outputs = []
        for reply in replies:
            if reply.status == 200:
                outputs.append(self.dialect.output(reply.json()))
                request = json.dumps(requests[reply.number % len(requests)])
                self.outputs.setdefault(request, set()).add(json.dumps(outputs[-1]))
        return outputs

    @contextmanager
    def turn(self):
        """Idle servers poll, so each is frozen outside its turns. It first catches up on its
        timers, and afterwards finishes the work that the run left behind."""
        signal_all(self._processes(), signal.SIGCONT)
        if self.contender.server == "celeriac":
            # Its leases ran out meanwhile, and it is ready once they are renewed.
            eventually(lambda: self.process.api.model(self.workload.name)["ready"])
        self._await_quiet()
        yield
        self._await_quiet()
        signal_all(self._processes(), signal.SIGSTOP)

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
        return tree(self.process)

    def _await_quiet(self):
        for _ in range(int(_SETTLE_S / _SAMPLE_S)):
            processes = self._processes()
            before_s = cpu_s(processes)
            time.sleep(_SAMPLE_S)
            if cpu_s(processes) - before_s <= _QUIET_CORES * _SAMPLE_S:
                return
        print(f"{self.contender.label} is still busy after {_SETTLE_S} s without load.", flush=True)


class Engine(Server):
    """A library, which gets all of a run's requests at once and times them itself."""

    has_latencies = False

    def closed_loop(self, requests, clients):
        """Each reply is dated at the end of the run."""
        (reply,) = super().closed_loop([{"requests": requests, "clients": clients}], 1)
        if reply.status != 200:
            raise SystemExit(f"{self.contender.label} has failed:\n{self.process.log()[-4000:]}")
        run = reply.json()
        return [
            load.Reply(number, 0, run["seconds"], 200, json.dumps(output).encode())
            for number, output in enumerate(run["outputs"])
        ]
