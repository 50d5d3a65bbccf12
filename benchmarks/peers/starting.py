"""Install and start each kind of contender."""

import json
import time
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata

import psutil

from benchmarks import load
from benchmarks.peers import conversions, dialects, engines, environments, llama_cpp, servers
from benchmarks.peers.running import Engine, Server
from tests.harness import Stack, eventually, free_port

_START_S = 600


def install(contender, workload):
    """Whatever is slow the first time, so that it fails before any measuring starts."""
    if contender.server == "llama-server":
        llama_cpp.server()
    elif contender.server != "celeriac":
        environments.python(contender.server)
    if contender.server in conversions.FORMATS:
        conversions.folder(contender.server, workload)


def version(server):
    if server == "llama-server":
        return f"from llama-cpp-python {llama_cpp.VERSION}"
    return metadata.version(server) if server == "celeriac" else environments.version(server)


@contextmanager
def started(contender, workload, folder):
    starters = {
        "celeriac": _start_celeriac,
        "llama-server": _start_llama_server,
        **dict.fromkeys(engines.NAMES, _start_engine),
    }
    with Stack(folder) as stack:
        server = starters.get(contender.server, _start_peer)(contender, workload, stack)
        server.check_loopback()
        yield server


def _start_celeriac(contender, workload, stack):
    manifest = dict(contender.settings)
    durability = manifest.pop("durability", "process")
    workload.add_to(stack, **manifest)
    process = stack.serve("--durability", durability, flower=True)
    workload.await_loaded(process.api)
    process.api.await_ready(workload.name, replicas=manifest.get("replicas", 1))
    return Server(contender, workload, process, process.api.port, dialects.celeriac(workload))


def _start_peer(contender, workload, stack):
    settings = servers.Settings(workload.name, free_port(), free_port(), **contender.settings)
    process = _start_module(stack, servers, contender.server, settings)
    server = Server(contender, workload, process, settings.port, dialects.PEERS[contender.server])
    _await(server, lambda: process.log().count(servers.LOADED) >= settings.workers)
    _await(server, lambda: _status(server, "/"))
    return server


def _start_engine(contender, workload, stack):
    folder = str(conversions.folder(contender.server, workload))
    settings = engines.Settings(workload.name, free_port(), folder, **contender.settings)
    process = _start_module(stack, engines, contender.server, settings)
    engine = Engine(contender, workload, process, settings.port, dialects.ENGINE)
    _await(engine, lambda: servers.LOADED in process.log())
    return engine


def _start_llama_server(contender, workload, stack):
    port, folder = free_port(), conversions.folder(contender.server, workload)
    process = stack.start(contender.server, llama_cpp.command(folder, port, **contender.settings))
    server = Server(contender, workload, process, port, dialects.PEERS[contender.server])
    _await(server, lambda: _status(server, "/health") == 200)
    return server


def _start_module(stack, package, peer, settings):
    return stack.start(
        peer,
        [environments.python(peer), "-m", f"{package.__name__}.on_{peer}"],
        **environments.VARIABLES,
        **{servers.VARIABLE: json.dumps(asdict(settings))},
        OMP_NUM_THREADS=str(max(1, psutil.cpu_count() // settings.workers)),
    )


def _await(server, condition):
    def holds():
        server.check_loopback()
        time.sleep(0.25)
        return condition()

    eventually(holds, _START_S)


def _status(server, path):
    return load.closed_loop(server.port, lambda _: load.get(path), 1, count=1)[0].status
