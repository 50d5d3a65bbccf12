"""Checks the deployment files with their own tools, and no container engine: `make check-deploy`.

It needs docker-compose, kubectl, kube-apiserver, etcd, prometheus and openssl on PATH. The
conda-forge packages are docker-compose, kubernetes-client, kubernetes-server, etcd and prometheus.
"""

import json
import re
import secrets
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.deploy import queries
from tests.deploy.compose import PASSWORDS, SERVICES, Deployment, SentinelDeployment, interpolate
from tests.harness import ROOT, Api, eventually, free_port
from tests.upstream.scripted import scripted_upstream, stream
from tests.upstream.scripted import text as piece

OVERLAYS = ["base", "keda", "sentinel"]


def attempt(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def dotenv(tmp_path):
    """.env.example, filled in."""
    text = (ROOT / ".env.example").read_text()
    file = tmp_path / ".env"
    file.write_text(re.sub(r"^#?(\w+_PASSWORD=)$", r"\1filled", text, flags=re.MULTILINE))
    return file


def compose_config(dotenv):
    options = ["--env-file", dotenv, "--profile", "gpu"]
    command = [shutil.which("docker-compose") or "docker-compose", *options]
    return attempt(*command, "config", "--format", "json", cwd=ROOT, env={})


@pytest.mark.parametrize("services", [SERVICES, SentinelDeployment.services])
def test_compose_reads_its_files_as_the_tests_do(dotenv, services):
    if services is not SERVICES:
        dotenv.write_text(dotenv.read_text().replace("#COMPOSE_FILE", "COMPOSE_FILE"))
    done = compose_config(dotenv)
    assert (done.returncode, done.stderr) == (0, "")

    values = dict.fromkeys([*PASSWORDS, "SENTINEL_PASSWORD"], "filled")
    theirs = json.loads(done.stdout)["services"]
    assert theirs.keys() == services.keys()
    for name, service in theirs.items():
        ours = services[name]["environment"]
        assert service["environment"] == {key: interpolate(ours[key], values) for key in ours}
        for key in ("entrypoint", "command"):
            words = [interpolate(word, values) for word in services[name].get(key, [])]
            assert (service.get(key) or []) == words
        assert "healthcheck" in service or name == "migrate"
    mounts = [mount for service in theirs.values() for mount in service.get("volumes", [])]
    data = [mount["source"] for mount in mounts if mount["target"] == "/data"]
    assert sorted(data) == sorted(name for name in theirs if name.startswith(("redis", "sentinel")))


@pytest.mark.parametrize("password", PASSWORDS)
def test_compose_names_a_password_that_was_left_empty(dotenv, password):
    dotenv.write_text(dotenv.read_text().replace(f"{password}=filled", f"{password}="))

    done = compose_config(dotenv)

    assert done.returncode != 0
    assert f"{password} is missing" in done.stderr


def test_the_gateway_image_installs_its_roles_and_no_torch(tmp_path):
    """Follows the Dockerfile's COPY and pip lines in a new virtual environment."""
    dockerfile, source = (ROOT / "api" / "Dockerfile").read_text(), tmp_path / "src"
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    source.mkdir()
    for line in re.findall(r"^COPY (?!--)(.*) \S+$", dockerfile, re.MULTILINE):
        assert set(line.split()) <= set(sent)
        run("cp", "-r", *line.split(), source, cwd=ROOT)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"

    run(programs / "pip", *shlex.split(re.search(r" pip (install .*)", dockerfile)[1]), cwd=source)

    assert "torch" not in run(programs / "pip", "freeze")
    modules = "celeriac_api.server, celeriac_workers.keeper.main, flower.app, psycopg"
    run(programs / "python", "-I", "-c", f"import {modules}")
    run(programs / "celeriac", "migrate", cwd=tmp_path)
    run(programs / "celeriac", "check", ROOT / "models")


@pytest.fixture(scope="module")
def kubectl(shared_stack):
    """The start of a command for an API server on loopback, which has no nodes."""
    folder, token = shared_stack.folder, secrets.token_hex(16)
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    listen = [f"--listen-client-urls={etcd}", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    shared_stack.start("etcd", ["etcd", *listen, f"--advertise-client-urls={etcd}"])
    run("openssl", "genrsa", "-out", folder / "accounts.pem", "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = [
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certificates",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.pem",
        "--service-account-signing-key-file=accounts.pem",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    shared_stack.start("kube-apiserver", server)
    (folder / "kubeconfig").touch()
    command = [
        "kubectl",
        f"--kubeconfig={folder / 'kubeconfig'}",
        f"--cache-dir={folder / 'cache'}",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={folder / 'certificates' / 'apiserver.crt'}",
        f"--token={token}",
        "--warnings-as-errors",
    ]
    eventually(lambda: attempt(*command, "get", "--raw=/readyz").returncode == 0, timeout_s=120)
    run(*command, "apply", "-f", ROOT / "k8s" / "base" / "namespace.yaml")
    for kind in ("ScaledObject", "TriggerAuthentication"):
        run(*command, "apply", "-f", "-", input=json.dumps(stand_in_for_keda(kind)))
    established = "{.items[*].status.conditions[?(@.type=='Established')].status}"
    eventually(lambda: run(*command, "get", "crd", f"-ojsonpath={established}") == "True True")
    return command


def stand_in_for_keda(kind):
    """A definition that takes any fields. So the dry run doesn't check those of KEDA's kinds."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.keda.sh"},
        "spec": {
            "group": "keda.sh",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        },
    }


def rendered(overlay):
    return run("kubectl", "kustomize", ROOT / "k8s" / overlay)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_accepts_the_manifests_without_a_warning(kubectl, overlay):
    run(*kubectl, "apply", "--dry-run=server", "-k", ROOT / "k8s" / overlay)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("readinessProbe", "readynessProbe", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
    ],
)
def test_the_dry_run_refuses_a_mistake(kubectl, right, wrong, complaint):
    manifests = rendered("base").replace(right, wrong)

    done = attempt(*kubectl, "apply", "--dry-run=server", "-f", "-", input=manifests)

    assert done.returncode != 0
    assert complaint in done.stderr


@pytest.mark.parametrize("overlay", ["keda", "sentinel"])
def test_the_pods_refer_only_to_what_exists(kubectl, dotenv, overlay):
    """What the API server leaves to the nodes: secrets' keys, $(VARIABLES) and models' names."""
    create = ["create", "secret", "generic", "celeriac", f"--from-env-file={dotenv}"]
    secret = json.loads(run(*kubectl, *create, "--dry-run=server", "-ojson"))["data"]
    resources = list(yaml.safe_load_all(rendered(overlay)))
    pods = {
        resource["metadata"]["name"]: resource["spec"]["template"]["spec"]
        for resource in resources
        if resource["kind"] in ("Deployment", "StatefulSet")
    }
    served = []
    for container in (
        c for p in pods.values() for c in p["containers"] + p.get("initContainers", [])
    ):
        known, arguments = set(), container.get("args", [])
        for variable in container["env"]:
            assert set(re.findall(r"\$\((\w+)\)", variable.get("value", ""))) <= known
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                assert source.get("optional") or source["key"] in secret
            known.add(variable["name"])
        assert set(re.findall(r"\$\((\w+)\)", " ".join(arguments))) <= known
        if "--models" in arguments:
            served += arguments[arguments.index("--models") + 1].split(",")

    assert sorted(served) == sorted(file.parent.name for file in ROOT.glob("models/*/model.yaml"))
    for scaler in (resource for resource in resources if resource["kind"] == "ScaledObject"):
        assert scaler["spec"]["scaleTargetRef"]["name"] in pods


@pytest.fixture
def upstream():
    with scripted_upstream() as upstream:
        yield upstream


def test_prometheus_scrapes_with_a_key_draws_every_panel_and_raises_the_right_alerts(
    stack, upstream
):
    stack.add_model("chat", runtime="openai", source=upstream.url, options={"model": "m"})
    usage = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}
    stack.add_puppet("echo")
    stack.add_puppet("unserved")
    deployment = Deployment(stack, gateways=1, workers=1, CPU_MODELS="echo,chat")
    api = deployment.gateways[0].api
    folder = shutil.copytree(ROOT / "monitoring", stack.folder / "monitoring")
    key = deployment.gateways[0].run("keys", "create", "monitoring", "--max-queued", 1)
    (folder / "metrics.key").write_text(f"{key}\n")
    config, port = folder / "prometheus.yml", free_port()
    config.write_text(config.read_text().replace("8000", str(api.port)).replace("15s", "1s"))
    listen = f"--web.listen-address=127.0.0.1:{port}"
    stack.start("prometheus", ["prometheus", f"--config.file={config}", listen])
    prometheus = Api(port)
    eventually(lambda: prometheus.get("/-/ready").status_code == 200)

    def ask(path, **params):
        return prometheus.get(f"/api/v1/{path}", params=params).raise_for_status().json()["data"]

    def is_drawn(panel):
        assert api.predict("echo", 1).status_code == 200
        upstream.replies.put(stream(piece("Hi there", "stop"), usage, "data: [DONE]\n\n"))
        assert api.predict("chat", "Hello").status_code == 200
        query = panel.replace("$model", ".*").replace("$__rate_interval", "1m")
        return any(series["value"][1] != "NaN" for series in ask("query", query=query)["result"])

    def raised():
        return {alert["labels"]["alertname"] for alert in ask("alerts")["alerts"]}

    for panel in queries.PANELS:
        eventually(lambda panel=panel: is_drawn(panel))
    eventually(lambda: not raised())
    (group,) = ask("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(queries.ALERTS)

    api.queue("unserved", 1)
    eventually(lambda: "CeleriacModelUnserved" in raised())
    deployment.redis.process.stop()
    eventually(lambda: "CeleriacDown" in raised())
