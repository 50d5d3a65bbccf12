"""Load from `wrk`, for rates at which a Python client would take much of the machine."""

import json
import subprocess
from pathlib import Path

_SCRIPT = Path(__file__).with_suffix(".lua")


def run(port, path, document, connections, seconds):
    """Gives the `rate` of good answers, `p50_ms`, and the counts `sent` and `failed`."""
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "-s", _SCRIPT]
    url = f"http://127.0.0.1:{port}{path}"
    printed = subprocess.check_output(["wrk", *options, url, "--", json.dumps(document)])
    return json.loads(printed.splitlines()[-1])
