"""Sets the examples up in a stack, as their manual says to."""

import shutil
import subprocess
import sys

import httpx

from tests.harness import ROOT, eventually, free_port


def add_example(stack, name):
    shutil.copytree(ROOT / "examples" / name, stack.repository, dirs_exist_ok=True)
    subprocess.run([sys.executable, stack.repository / "make_models.py"], check=True)


def start_feature_store(stack, script=None):
    port = free_port()
    stack.start("store", [sys.executable, script or stack.repository / "store.py", port])
    manifest = stack.repository / "score" / "model.yaml"
    manifest.write_text(manifest.read_text().replace(":8100", f":{port}"))
    url = f"http://127.0.0.1:{port}/features"
    eventually(lambda: httpx.get(url, params={"customer": 1}, trust_env=False).is_success)
    return url
