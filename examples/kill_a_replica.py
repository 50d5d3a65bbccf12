"""Streams an answer, and kills the replica that is writing it. Another finishes the sentence.

python examples/kill_a_replica.py [MODEL]

MODEL is a chat model's Hub id or folder. The script starts and stops a Celeriac of its own.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from celeriac import Client

QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
PARAMS = {"max_new_tokens": 80, "min_new_tokens": 40, "do_sample": True, "seed": 1}
KILL_AFTER_PIECES = 12


def main(source):
    with two_replicas_of(source) as (url, replicas), Client(url) as client:
        cpu_before = {replica: replica.cpu_times().user for replica in replicas}
        job, text = client.submit("chat", QUESTION, PARAMS), ""
        for count, piece in enumerate(job.stream(), 1):
            text += piece
            print(piece, end="", flush=True)
            if count == KILL_AFTER_PIECES:
                writer = max(replicas, key=lambda it: it.cpu_times().user - cpu_before[it])
                writer.kill()
                print(f" [kill -9 {writer.pid}]", end="", flush=True)
        undisturbed = client.predict("chat", QUESTION, PARAMS)
    print(f"\n\nReplicas that worked on the job: {job.attempts}")
    print(f"The stream equals the job's output: {text == job.output['text']}")
    print(f"It equals an undisturbed run's: {text == undisturbed['text']}")


@contextmanager
def two_replicas_of(source):
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        model = Path(folder, "models", "chat")
        model.mkdir(parents=True)
        manifest = {"runtime": "text-generation", "source": source, "replicas": 2}
        (model / "model.yaml").write_text(json.dumps(manifest))
        port = free.getsockname()[1]
        free.close()
        command = [sys.executable, "-m", "celeriac_cli", "serve", "--no-flower", f"--port={port}"]
        # Without the variables that could point it at a Redis or a database that is in use.
        env = {name: it for name, it in os.environ.items() if not name.startswith("CELERIAC_")}
        env["CELERIAC_LOG_LEVEL"] = "error"
        with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as serve:
            try:
                url = f"http://127.0.0.1:{port}"
                yield url, await_replicas(serve, url)
            finally:
                serve.terminate()


def await_replicas(serve, url):
    print("Loading two replicas…\n", file=sys.stderr)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while serve.poll() is None:
        with suppress(OSError), opener.open(f"{url}/v1/models/chat") as response:
            replicas = json.load(response)["replicas"]
            states = [replica["state"] for replica in replicas]
            if states == ["ready", "ready"]:
                return [psutil.Process(replica["pid"]) for replica in replicas]
            if "failed" in states:
                break
        time.sleep(0.2)
    sys.exit("The model could not be served.")


if __name__ == "__main__":
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    main(str(Path(source).resolve()) if Path(source).exists() else source)
