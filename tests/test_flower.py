"""Flower and the API's docs as an operator meets them, in a real browser."""

import time

import celery
import httpx
import pytest
from celery.events import Event
from celery.events.state import State
from playwright.sync_api import expect

from celeriac._jobs import Record
from celeriac_workers import events
from tests.browser import open_page
from tests.harness import eventually, free_port, is_running

LOGIN = {"username": "admin", "password": "open-sesame"}


@pytest.fixture(scope="module")
def stack(shared_stack):
    stack = shared_stack
    stack.add_puppet("echo", batch={"max_size": 1})
    stack.add_puppet("other_model")
    stack.redis_server = stack.start_redis()
    stack.flower_url = f"http://127.0.0.1:{(port := free_port())}"
    stack.flower = stack.role("flower", "--port", port, FLOWER_BASIC_AUTH="admin:open-sesame")
    stack.running_worker = stack.worker()
    return stack


@pytest.fixture(scope="module")
def api(stack):
    api = stack.gateway().api
    api.await_ready("echo", "other_model")
    return api


@pytest.fixture(scope="module")
def flower(stack):
    auth = tuple(LOGIN.values())
    with httpx.Client(base_url=stack.flower_url, auth=auth, trust_env=False, timeout=30) as client:
        eventually(lambda: client.get("/ready", auth=None).is_success)
        yield client


@pytest.fixture(scope="module")
def shared_page(stack, flower):
    with open_page(base_url=stack.flower_url, http_credentials=LOGIN) as page:
        yield page


@pytest.fixture
def page(shared_page, api):
    yield shared_page
    shared_page.goto("about:blank")
    problems, shared_page.problems[:] = shared_page.problems[:], []
    assert problems == []


def row(flower, job_id, state):
    """Waits for it in the list, which looks no job up by its id."""
    return eventually(lambda: flower.get(f"/api/tasks?state={state}").json().get(job_id))


def press(page, selector, says):
    page.locator(selector).click()
    toast = page.locator(".toast")
    expect(toast).to_contain_text(says)
    toast.evaluate("toast => toast.remove()")


def open_worker(page, tab="pool"):
    page.goto("/workers")
    page.locator("tr:not(.worker-offline) .worker-name-link").click()
    page.locator(f"#worker-tab-{tab}").click()


def counts(api):
    return [len(api.replicas(name)) for name in ("echo", "other_model")]


def test_a_long_wait_is_not_taken_for_a_wrong_clock(caplog):
    now, state = time.time(), State()
    record = Record("job", "echo", 2, 0, created_at=now - 3600, started_at=now - 600)

    for fields in events.begun(record):
        state.event(Event(**fields, hostname="worker", local_received=now, clock=0))

    assert (state.tasks["job"].received, state.tasks["job"].started) == (now - 3600, now - 600)
    assert "drift" not in caplog.text


def test_a_failure_shows_its_class_and_where_to_read_the_rest(page, api, flower):
    job_id = api.queue("echo", {"do": "raise", "name": "Ada"})

    assert row(flower, job_id, "FAILURE")["exception"] == "ValueError (model_error)"
    page.goto("/tasks")
    for state in ("STARTED", "SUCCESS", "RETRY", "", "FAILURE"):
        with page.expect_response("**/tasks/datatable"):
            page.locator(f".task-state-filter[data-task-state='{state}']").click()
    page.get_by_title(job_id).click()
    expect(page.locator("#task-page")).to_contain_text(f"celeriac jobs show {job_id}")
    assert "Ada" not in page.content()
    (worker,) = flower.get("/workers?json=1").json()["data"]
    assert (worker["task-received"], worker["task-failed"]) == (1, 1)
    for button in (".task-uuid-copy", ".task-traceback-copy"):
        page.locator(button).click()
        expect(page.locator(button)).to_have_attribute("title", "Copied")


def test_a_waiting_job_is_revoked_and_a_running_one_terminated(page, api, flower, stack, gate):
    running = api.queue("echo", {"gate": gate.name})
    api.await_running(running)
    waiting = api.queue("echo", "never run")

    assert "worker" not in row(flower, waiting, "RECEIVED")
    for job_id, button in ((waiting, "#task-revoke"), (running, "#task-terminate")):
        page.goto(f"/task/{job_id}")
        press(page, button, "Revoked")
        assert api.job(job_id)["status"] == "canceled"
    gate.open()

    row(flower, api.queue("echo", "next"), "SUCCESS")
    assert flower.get("/api/tasks?state=REVOKED").json().keys() >= {waiting, running}
    assert "never run" not in stack.inputs_seen("echo")


def test_a_cancel_just_before_the_call_ends_overrules_the_replica(api, flower, gate):
    job_id = api.queue("echo", {"gate": gate.name})
    row(flower, job_id, "STARTED")

    api.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
    gate.open()

    assert row(flower, job_id, "REVOKED")["exception"] == "canceled"


def test_a_job_that_has_ended_is_not_said_to_be_revoked(api, flower):
    job_id = api.predict("echo", "x" * 100_000).json()["id"]
    assert row(flower, job_id, "SUCCESS")["runtime"] > 0

    response = flower.post(f"/api/task/revoke/{job_id}")

    assert (response.status_code, response.text) == (409, "The job has already ended, as SUCCESS.")


def test_a_long_backlog_has_few_rows_and_any_job_is_found_by_its_id(page, api, flower, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    first, *_, last = [api.queue("echo", n) for n in range(130)]

    row(flower, first, "RECEIVED")
    assert len(flower.get("/api/tasks?state=RECEIVED").json()) <= 100
    page.goto("/tasks")
    page.locator("input[type=search]").fill(last)
    expect(page.locator(f"tr[id='{last}']")).to_contain_text("RECEIVED")
    page.goto("/broker")
    cells = ["model.echo", "130", "1", "130", "1", "—"]
    expect(page.locator("tr[id='model.echo'] td")).to_have_text(cells)

    api.post("/v1/models/echo/cancel").raise_for_status()
    eventually(lambda: not flower.get("/api/tasks?state=RECEIVED").json())
    row(flower, last, "REVOKED")


def test_a_stock_clients_waiting_messages_have_rows_without_input(api, flower, stack, gate):
    api.await_running(api.queue("echo", {"gate": gate.name}))
    with celery.Celery(broker=stack.redis_url, task_send_sent_event=True) as app:
        revoked, expired = (
            app.send_task("model.echo", ["private words"], queue="model.echo", expires=expires).id
            for expires in (None, 0.5)
        )

    assert row(flower, revoked, "RECEIVED")["name"] == "model.echo"
    flower.post(f"/api/task/revoke/{revoked}").raise_for_status()
    gate.open()

    assert row(flower, expired, "REVOKED")["exception"] == "expired"
    row(flower, revoked, "REVOKED")
    assert "private words" not in flower.get("/api/tasks").text
    assert "private words" not in stack.inputs_seen("echo")


def test_another_applications_task_keeps_its_stock_row(flower, stack):
    with celery.Celery(broker=stack.redis_url) as app, app.events.default_dispatcher() as sender:
        sender.send("task-sent", uuid="theirs", name="mail.send", args="['hi']")

    assert row(flower, "theirs", "PENDING")["args"] == "['hi']"


def test_the_routes_that_we_replace_ask_for_the_login(flower):
    pages = ("/task/x", "/tasks/datatable", "/worker/x", "/broker", "/api/task/info/x")
    buttons = ("/api/task/revoke/x", "/api/task/timeout/x", "/api/task/rate-limit/x")

    replies = [flower.get(path, auth=None) for path in (*pages, "/api/queues/length")]
    replies += [flower.post(path, auth=None) for path in buttons]

    assert {reply.status_code for reply in replies} == {401}


def test_a_workers_page_ties_replicas_to_models_and_devices(page, api, gate):
    job_id = api.queue("echo", {"gate": gate.name})
    api.await_running(job_id)

    open_worker(page)

    for name in ("echo", "other_model"):
        line = page.locator("#tab-pool tr", has_text=f"Replica {api.replicas(name)[0]['pid']}")
        expect(line).to_contain_text(f"{name} on cpu (ready)")
    for tab in page.locator("[role=tab]").all():
        tab.click()
        expect(page.locator(f"#{tab.get_attribute('aria-controls')}")).to_be_visible()
    expect(page.locator("#tab-tasks")).to_contain_text(job_id)
    for theme in ("dark", "light", "system"):
        page.locator("#theme-toggle").click()
        page.locator(f".theme-option[data-bs-theme-value={theme}]").click()


def test_every_button_of_a_workers_page_acts_or_gives_its_reason(page, api):
    open_worker(page)
    press(page, "#worker-pool-shrink", "No model has more than one replica")
    page.fill("#min-autoscale", "1")
    page.fill("#max-autoscale", "2")
    press(page, "#worker-pool-autoscale", "Use Grow and Shrink")
    press(page, "#worker-pool-grow", "Growing")
    eventually(lambda: counts(api) == [2, 2])
    press(page, "#worker-pool-shrink", "Shrinking")
    eventually(lambda: counts(api) == [1, 1])

    page.locator("#worker-tab-limits").click()
    for field in page.locator("#limits-table input").all():
        field.fill("5")
    press(page, "[id='task-rate-limit-model.echo']", "A model has no rate limit")
    for kind in ("soft", "hard"):
        press(page, f"[id='task-timeout-{kind}-model.echo']", "`timeout_s` in its model.yaml")

    page.locator("#worker-tab-queues").click()
    page.fill("#add-consumer-name", "model.missing")
    press(page, "#worker-add-consumer", "no such model. It has: echo, other_model")
    page.fill("#add-consumer-name", "model.echo")
    press(page, "#worker-add-consumer", "2 of echo")
    eventually(lambda: counts(api) == [2, 1])
    press(page, "[id='worker-cancel-consumer-model.echo']", "0 of echo")
    eventually(lambda: counts(api) == [0, 1])
    job_id = api.queue("echo", "kept meanwhile")
    press(page, "#worker-add-consumer", "1 of echo")
    assert api.ended(job_id)["status"] == "succeeded"

    (old,) = eventually(lambda: api.replicas("echo"))
    for action, says in (
        ("refresh", "refreshed"),
        ("refresh-all", "All"),
        ("pool-restart", "Rest"),
    ):
        page.locator("#worker-group").click()
        press(page, f"#worker-{action}", says)
    eventually(lambda: not is_running(old["pid"]))


def test_the_docs_need_no_internet_and_begin_with_our_routes(page, api):
    page.goto(api.url)

    expect(page.locator(".opblock-tag").first).to_have_attribute("data-tag", "jobs")
    page.locator(".opblock-summary-path[data-path='/healthz']").click()
    page.locator(".try-out__btn").click()
    page.locator(".execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")


def test_a_lost_workers_job_waits_again_and_then_names_its_next_worker(api, flower, stack, gate):
    job_id = api.queue("echo", {"gate": gate.name})
    lost = row(flower, job_id, "STARTED")["worker"]

    stack.running_worker.kill_tree()
    keeper = stack.keeper()
    row(flower, job_id, "RETRY")
    keeper.kill_tree()
    gate.open()
    stack.running_worker = stack.worker()

    done = row(flower, job_id, "SUCCESS")
    assert (done["worker"] != lost, done["retries"]) == (True, 1)
    assert flower.get("/api/workers?status=1").json() == {lost: False, done["worker"]: True}


def test_an_outage_is_logged_once_and_rows_come_again_after_it(api, flower, stack):
    earlier_log = stack.flower.log()
    stack.redis_server.stop()
    eventually(lambda: flower.get("/ready").status_code == 503)
    assert flower.post("/api/task/revoke/some-job").status_code == 503

    stack.redis_server.start()
    eventually(lambda: flower.get("/ready").is_success)

    job_id = eventually(lambda: api.submit("echo", {"do": "invalid"}).json().get("id"))
    assert row(flower, job_id, "FAILURE")["exception"] == "invalid_input"
    log = stack.flower.log().removeprefix(earlier_log)
    assert (log.count("Redis is unavailable"), log.count("Redis is back")) == (1, 1)
    assert len(log.splitlines()) == 3  # The other line is the refused revoke.


def test_shut_down_ends_the_worker(page, flower, stack):
    eventually(lambda: any(flower.get("/api/workers?status=1").json().values()))
    open_worker(page)

    page.locator("#worker-group").click()
    press(page, "#worker-shutdown", "Shutting down")

    assert stack.running_worker.popen.wait(60) == 0
