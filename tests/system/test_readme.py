"""A newcomer's first commands, with real models."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from celeriac_workers.kernels.library import available
from tests.harness import ROOT, Api, eventually, free_port, is_running


def test_the_readme_leads_to_a_summary(stack):
    readme = (ROOT / "README.md").read_text()
    start, ask = re.findall(r"```sh\n(.*?)\n```", readme, re.DOTALL)[:2]
    port = free_port()
    ports = {"CELERIAC_HTTP_PORT": str(port), "CELERIAC_FLOWER_HTTP_PORT": str(free_port())}

    make = stack.start("make", [*start.split(), "-C", ROOT], MAKEFLAGS="", ARGS="", **ports)

    printed = eventually(lambda: re.search(r"Celeriac is up.*(curl .*)\n", make.log(), re.S), 240)
    for command in (ask.replace(":8000", f":{port}"), printed[1]):
        job = json.loads(subprocess.check_output(command, shell=True))
        assert "library will close" in job["output"]["text"]
    assert ("kernels, in int16" in make.log()) == bool(available())
    assert Api(port).model("pegasus")["ready"] is False
    processes = make.descendants()
    os.killpg(make.pid, signal.SIGINT)
    make.popen.wait(60)
    assert not [process for process in processes if is_running(process.pid)]


def test_a_wheel_serves_a_hub_id_outside_the_checkout(stack):
    def run(*command):
        subprocess.run(command, check=True, capture_output=True)

    venv = stack.folder / "venv"
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", stack.folder, ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (wheel,) = stack.folder.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", venv, "install", "--no-deps", "--no-index", wheel)
    # The dependencies are borrowed. A folder named in a .pth file has its own .pth files ignored,
    # so the checkout's editable install stays out of sight.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    ask = "from celeriac_workers.kernels.library import available; print(*available())"
    installed = subprocess.check_output([venv / "bin" / "python", "-I", "-c", ask], text=True)
    assert installed.split() == available()
    port = free_port()

    command = [venv / "bin" / "celeriac", "serve", "google/flan-t5-small", "--no-flower"]
    serve = stack.start("serve", [*command, "--port", port])

    api = Api(port)
    api.await_ready("flan-t5-small", timeout_s=240)
    job = api.predict("flan-t5-small", "Translate to German: The house is small.").json()
    assert "Haus" in job["output"]["text"]
    assert api.predict("flan-t5-small", "a", params={"beams": 2}).json()["code"] == "invalid_input"
    assert {Path(p.cmdline()[0]).parent for p in serve.descendants() if "-m" in p.cmdline()} == {
        venv / "bin"
    }
