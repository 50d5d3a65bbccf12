"""`celeriac+redis://`: a stock client finds results that Redis has dropped."""

from datetime import UTC, datetime
from decimal import Decimal

import celery
import pytest
from celery.exceptions import ImproperlyConfigured, TaskRevokedError
from celery.result import ResultSet
from sqlalchemy import insert, select

from celeriac import JobFailed
from celeriac._sql.database import Database
from celeriac._sql.tables import jobs
from celeriac.errors import StoreUnavailable
from tests.harness import eventually
from tests.postgres import start_postgres
from tests.redis_pair import MASTER, RedisPair

VALUES = [b"\x89PNG", datetime(2026, 1, 5, tzinfo=UTC), Decimal("1.10")]


@pytest.fixture(scope="module")
def pair(shared_stack):
    shared_stack.add_puppet("echo", batch={"max_size": 1})
    return RedisPair.on_loopback(shared_stack, sentinels=1)


@pytest.fixture(scope="module")
def api(pair, shared_stack):
    shared_stack.migrate()
    shared_stack.worker()
    shared_stack.keeper(CELERIAC_RESULT_TTL_S="0.2")
    return shared_stack.gateway().api


@pytest.fixture(scope="module")
def connect(api, pair, shared_stack):
    def connect(url=None, database=f"sqlite:///{shared_stack.state / 'history.db'}"):
        url, sentinel = url or pair.url(pair.servers[0]), {"master_name": MASTER}
        return celery.Celery(
            broker=url,
            backend=f"celeriac+{url}",
            broker_transport_options=sentinel,
            result_backend_transport_options=sentinel | {"database_url": database},
            set_as_current=False,
        )

    return connect


@pytest.fixture(scope="module")
def dropped(api, connect, shared_stack):
    """The ids of jobs that only history has."""
    gate = shared_stack.folder / "gate"
    ids = {"plain": api.queue("echo", {"gate": str(gate)})}
    api.await_running(ids["plain"])
    ids["canceled"] = api.queue("echo", 1)
    api.post(f"/v1/jobs/{ids['canceled']}/cancel")
    ids["failed"] = api.queue("echo", {"do": "invalid"})
    ids["tagged"] = connect().send_task("model.echo", [VALUES], queue="model.echo").id
    gate.touch()
    eventually(lambda: len(api.get("/v1/jobs").json()["jobs"]) == 4)
    eventually(lambda: not shared_stack.redis.keys("celery-task-meta-*"))
    return ids


def copied_to_postgres(stack):
    """Gives the URL of a PostgreSQL with the stack's history."""
    url = start_postgres(stack).url
    source, copy = Database(f"sqlite:///{stack.state / 'history.db'}"), Database(url)
    copy.migrate()
    with source.transaction() as old, copy.transaction() as new:
        new.execute(insert(jobs), old.execute(select(jobs)).mappings().all())
    copy.engine.dispose()
    return url


@pytest.mark.parametrize("setup", ["redis and sqlite", "sentinel and postgresql"])
def test_every_kind_of_outcome_comes_from_history(connect, dropped, shared_stack, setup):
    if setup == "redis and sqlite":
        app = connect()
    else:
        app = connect(shared_stack.redis_url, copied_to_postgres(shared_stack))
    results = {kind: app.AsyncResult(job_id) for kind, job_id in dropped.items()}

    assert results["tagged"].get(60)["echo"] == VALUES
    with pytest.raises(JobFailed, match="expected something else"):
        results["failed"].get(60)
    with pytest.raises(TaskRevokedError):
        results["canceled"].get(60)
    assert results["plain"].state == "SUCCESS"
    assert app.AsyncResult("no-such-job").state == "PENDING"


def test_a_set_of_results_may_be_part_old_and_part_new(connect, dropped):
    app = connect()
    new = app.send_task("model.echo", ["new"], queue="model.echo")

    outputs = ResultSet([app.AsyncResult(dropped["tagged"]), new], app=app).get(60)

    assert [output["echo"] for output in outputs] == [VALUES, "new"]


def test_http_gives_the_same_job_without_celerys_tags(api, dropped):
    assert api.job(dropped["tagged"])["output"]["echo"][0] == {"$bytes": "iVBORw=="}


def test_a_broken_database_fails_only_the_reads_that_need_it(connect, dropped, tmp_path):
    (tmp_path / "broken.db").write_text("not a database")
    app = connect(database=f"sqlite:///{tmp_path}/broken.db")

    assert app.send_task("model.echo", [{"sleep": 0.1}], queue="model.echo").get(60)
    with pytest.raises(StoreUnavailable, match="The database"):
        app.AsyncResult(dropped["plain"]).ready()


def test_a_missing_history_is_named_and_not_created(connect, tmp_path):
    with pytest.raises(ImproperlyConfigured, match=r"no history at .*CELERIAC_DATABASE_URL"):
        connect(database=f"sqlite:///{tmp_path}/missing.db").AsyncResult("any")

    assert not (tmp_path / "missing.db").exists()
