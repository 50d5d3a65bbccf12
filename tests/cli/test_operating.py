"""An operator's day on the command line: a pause, a rollout, and who used what."""

import json
import re
import signal
from datetime import UTC, datetime

import celery
import pytest
import yaml

from celeriac._sql.api_keys import create_key
from celeriac._sql.database import Database
from celeriac._sql.usage import UsageTable
from celeriac._usage import JobUsage
from tests.batches.helpers import add_shouter, answers, chats, create, ended
from tests.harness import ROOT, Api, eventually
from tests.openai_api.clients import connect, said


@pytest.fixture(scope="module")
def system(shared_stack):
    stack = shared_stack
    add_shouter(stack, "chat", group="all")
    add_shouter(stack, "chat-v2", group="all")
    add_shouter(stack, "private", group="all", history=False)
    flows = [ROOT / "tests/models/flows.py"]
    stack.add_model("flow", flows, runtime="pipeline", source="flows.py:script")
    stack.migrate()
    database = Database(f"sqlite:///{stack.state}/history.db")
    stack.keys = {it: create_key(database, it, it == "ops", None) for it in ("ops", "web", "lab")}
    stack.server = stack.serve()
    stack.apis = {name: Api(stack.server.api.port) for name in stack.keys}
    for name, api in stack.apis.items():
        api.headers["Authorization"] = f"Bearer {stack.keys[name]}"
    stack.apis["ops"].await_ready("chat", "chat-v2", "private", "flow")
    return stack


@pytest.fixture(autouse=True)
def _as_the_operator(system, celeriac, monkeypatch):
    monkeypatch.setenv("CELERIAC_URL", system.server.api.url)
    monkeypatch.setenv("CELERIAC_API_KEY", system.keys["ops"])


@pytest.fixture
def web(system):
    return system.apis["web"]


@pytest.fixture
def send_task(system):
    with celery.Celery(broker=system.redis_url, backend=system.redis_url) as app:
        yield lambda model, text: app.send_task(f"model.{model}", [text], queue=f"model.{model}")


@pytest.fixture
def set_canary(system, web):
    file = system.repository / "chat" / "model.yaml"
    plain = file.read_text()

    def set_canary(**canary):
        file.write_text(plain + (yaml.safe_dump({"canary": canary}) if canary else ""))
        system.server.send(signal.SIGHUP)
        eventually(lambda: web.model("chat")["canary"] == (canary or None))

    yield set_canary
    set_canary()


def test_a_waiting_job_is_found_and_canceled_during_a_pause(celeriac, system, web, gate, send_task):
    running = web.queue("chat", gate.name)
    web.await_running(running)
    assert celeriac("pause", "chat", "--api-key", system.keys["web"]).code == 1
    assert "The gateway has: chat," in celeriac("pause", "chta").err

    assert celeriac("pause", "chat").out == "chat is paused, with 0 queued and 1 running.\n"
    mistake, wanted = web.queue("chat", "a mistake"), web.queue("chat", "wanted")
    stock, other = send_task("chat", "stock"), system.apis["lab"].queue("chat", "other")
    gate.open()

    assert web.ended(running)["status"] == "succeeded"
    assert web.predict("chat-v2", "in the same process").status_code == 200
    assert (web.job(wanted)["status"], web.job(wanted)["eta_s"]) == ("queued", None)
    status = celeriac("status").out
    assert re.search(r"^chat +4 +0 .* paused \(1 ready\)", status, re.MULTILINE)
    assert "by key: web 2, lab 1\n" in status and "chat is paused, with 4 queued." in status
    assert web.get("/v1/status").json()["callers"] == [{"caller": "web", "queued": 2}]
    metrics = web.get("/metrics").text
    assert 'celeriac_paused{model="chat"} 1' in metrics
    assert 'celeriac_backlog_jobs{model="chat"} 0' in metrics

    listed = celeriac("jobs", "list", "--status", "queued").out
    assert re.search(f"{mistake} +chat +web +queued .* [0-9.]+ m?s ", listed)
    assert celeriac("jobs", "cancel", mistake).code == 0
    assert celeriac("resume", "chat").out.startswith("chat is resumed")
    assert [system.apis["ops"].ended(it)["status"] for it in (mistake, wanted, other)] == [
        "canceled",
        "succeeded",
        "succeeded",
    ]
    assert stock.get(60) == {"text": "STOCK"}


def test_a_tenth_of_the_traffic_goes_to_a_new_version_and_comes_back(celeriac, web, set_canary):
    replicas = web.replicas("chat")

    def until_the_canary_takes(text):
        return eventually(lambda: (it := web.submit("chat", text).json())["model"] != "chat" and it)

    set_canary(model="chat-v2", share=0.1)
    failed = until_the_canary_takes("fail")["id"]

    web.ended(failed)
    compared = celeriac("status").out.partition("Canary: chat-v2 gets 10% of chat's jobs.\n")[2]
    assert re.match(r" +MODEL .*ERRORS +P50 +P99\n +chat .*\n +chat-v2 .* [1-9][\d.]*% ", compared)
    eventually(lambda: failed in celeriac("jobs", "list", "--status", "failed").out)
    assert "ValueError: as asked" in celeriac("jobs", "show", failed).out

    set_canary()
    assert {web.submit("chat", "x").json()["model"] for _ in range(40)} == {"chat"}
    assert (
        web.job(celeriac("jobs", "retry", failed, "--api-key", key_of(web)).out.strip())["model"]
        == "chat"
    )
    assert web.replicas("chat") == replicas, "a change of canary reloads no model"


def key_of(api):
    return api.headers["Authorization"].split()[1]


def test_every_route_but_celery_s_follows_the_canary(system, web, set_canary, send_task):
    set_canary(model="chat-v2", share=1)

    with connect("sync", web, key_of(web)) as client:
        client.chat.completions.create(model="chat", messages=said("by openai"))
        batch = ended(client, create(client, chats("chat", ["by batch"])))
        assert answers(client, batch) == [("0", "BY BATCH")]
    web.post("/v1/models/chat:predict", json={"instances": ["by kserve"]}).raise_for_status()
    web.post("/predictions/chat", json="by torchserve").raise_for_status()
    run = web.predict("flow", [["call", "chat", "by step"]]).json()
    send_task("chat", "by celery").get(60)

    def seen_by(model):
        return set(re.findall("^by (.*)", (system.folder / f"{model}.texts").read_text(), re.M))

    assert seen_by("chat-v2") == {"openai", "batch", "kserve", "torchserve", "step"}
    assert (seen_by("chat"), run["steps"][0]["model"]) == ({"celery"}, "chat-v2")


def test_a_misspelled_canary_is_named_in_check_status_and_the_log(celeriac, system, set_canary):
    set_canary(model="chat-2", share=1)

    problem = "chat's canary, chat-2, is not a known model, so chat keeps all of its jobs."
    assert celeriac("check", system.repository)[::2] == (1, f"{problem}\n")
    assert celeriac("check", system.repository / "chat").code == 0
    assert problem in celeriac("status").out and problem in system.server.log()
    assert celeriac("predict", "chat", "x").code == 0


def test_a_key_sees_its_own_usage_which_needs_no_history_or_result(celeriac, system, send_task):
    ops, lab, web = (system.apis[name] for name in ("ops", "lab", "web"))
    for api in (lab, lab, lab, web):
        api.predict("private", "x").raise_for_status()
    stock = send_task("private", "x")
    stock.get(60)
    stock.forget()

    def usage(*flags):
        return json.loads(celeriac("usage", "--model", "private", "--json", *flags).out)["usage"]

    def by_key(*flags):
        return {
            it["caller"]: (it["jobs"], it["input_tokens"]) for it in usage("--by", "key", *flags)
        }

    eventually(lambda: by_key() == {"lab": (3, 9), "web": (1, 3), None: (1, 3)})
    assert by_key("--api-key", key_of(web)) == {"web": (1, 3)}
    assert web.get("/v1/usage?caller=lab").status_code == 403
    assert ops.get("/v1/usage?since=yesterday").status_code == 422


def test_usage_names_the_key_with_the_most_run_time(celeriac, system):
    day_s = datetime(2020, 1, 1, tzinfo=UTC).timestamp()
    runs = [("web", 0, 30), ("lab", 0, 40), ("lab", 86400, 50)]
    UsageTable(Database(f"sqlite:///{system.state}/history.db")).add(
        [JobUsage(str(s), "chat", key, day_s + at, 1000, 1, s) for key, at, s in runs]
    )

    assert celeriac("usage", "--by", "key", "--until", "2020-01-02").out.splitlines() == [
        "KEY  JOBS  TOKENS IN  TOKENS OUT  RUN TIME",
        "lab  2     2,000      2           90 s",
        "web  1     1,000      1           30 s",
        "",
        "From 2019-12-04 to 2020-01-02, UTC. lab used the most run time: 75%.",
    ]


def test_a_pause_outlives_a_restart_of_every_role_and_of_redis(celeriac, system):
    """Last in this file, since it replaces the server."""
    celeriac("pause", "chat")
    job_id = system.apis["web"].queue("chat", "after the restart")

    system.server.stop()
    api = system.serve().api
    api.headers["Authorization"] = f"Bearer {system.keys['ops']}"

    assert api.predict("chat-v2", "in the same process").status_code == 200
    assert (api.model("chat")["paused"], api.job(job_id)["status"]) == (True, "queued")
    assert api.post("/v1/models/chat/resume").json()["paused"] is False
    assert api.ended(job_id)["status"] == "succeeded"
