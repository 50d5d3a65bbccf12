"""How much a large file adds to a gateway's memory, on each way in and on its way out."""

import argparse
import hashlib
import os
import tempfile
import time

from benchmarks.processes import peak_rss_mib, rss_mib
from benchmarks.report import Report
from celeriac import Client
from tests.harness import Stack

MODEL = """
import hashlib
from celeriac import Model

class Digest(Model):
    def predict(self, inputs, params):
        return [{"sha256": digest(path), "file": path if params else None} for path in inputs]

def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
"""
MAX_GROWTH_MIB = 50
MIB = 2**20


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def by_files_route(api, path):
    with path.open("rb") as file:
        uploaded = api.post("/v1/files", files={"file": file}).raise_for_status().json()
    return api.predict("digest", {"$file": uploaded["id"]}).json()["output"]["sha256"]


def by_form(api, path):
    with path.open("rb") as file:
        job = api.post("/v1/models/digest/predict?wait_s=80", files={"input": file}).json()
    return job["output"]["sha256"]


def there_and_back(api, path):
    with Client(api.url) as client:
        output = client.predict("digest", path, {"echo": True})
        return sha256(client.download(output["file"], path))


WAYS = {
    "POST /v1/files": by_files_route,
    "a multipart submit": by_form,
    "a Path in the client, and a download": there_and_back,
}


def measure(report, name, mebibytes):
    """Each way gets a gateway that has served no file, and a folder that is deleted afterwards."""
    with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
        model = stack.add_model("digest", runtime="python", source="digest.py:Digest")
        (model / "digest.py").write_text(MODEL)
        stack.environment["CELERIAC_FILES_URL"] = str(stack.folder / "files")
        stack.start_redis()
        gateway, _ = stack.gateway(), stack.worker()
        gateway.api.await_ready("digest")
        with (path := stack.folder / "large").open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(mebibytes))
        sent, before, started = sha256(path), rss_mib(gateway.pid), time.monotonic()
        seen = WAYS[name](gateway.api, path)
        growth = peak_rss_mib(gateway.pid) - before
        seconds = time.monotonic() - started
    report.target(
        f"{mebibytes} MiB by {name} arrives whole, and adds under {MAX_GROWTH_MIB} MiB",
        f"{growth:.1f} MiB, in {seconds:.1f} s",
        seen == sent and growth < MAX_GROWTH_MIB,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the file's size")
    mebibytes = parser.parse_args().mib
    with Report() as report:
        for name in WAYS:
            measure(report, name, mebibytes)


if __name__ == "__main__":
    main()
