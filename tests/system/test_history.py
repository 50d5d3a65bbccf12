"""History in SQL, on SQLite and on PostgreSQL."""

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import delete

from celeriac._jobs import Ended, Record
from celeriac._sql import tables
from celeriac._sql.database import Database
from celeriac._sql.history import History
from celeriac.errors import InvalidRequest
from tests.harness import eventually
from tests.postgres import start_postgres


@pytest.fixture(scope="module")
def postgres(shared_stack):
    return start_postgres(shared_stack)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path, postgres):
    database = Database(
        postgres.url if request.param == "postgresql" else f"sqlite:///{tmp_path}/h"
    )
    database.migrate()
    with database.transaction() as connection:
        connection.execute(delete(tables.jobs))
    yield database
    database.engine.dispose()


def ended(n, output=b"null", **fields):
    fields = {"model": "m", "status": "succeeded", "finished_at": 100.0 + n // 2} | fields
    return Ended(Record(id=f"job-{n:03}", level=2, size=1, **fields), msgspec.Raw(output)), None


def ids(page):
    return [int(job.record.id[4:]) for job in page.jobs]


def test_the_migrations_make_the_tables_that_the_code_uses(database):
    database.migrate()

    with database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_job_archived_twice_keeps_its_first_outcome(database):
    history = History(database)

    history.add([ended(1, b'"nul \\u0000 and \xc3\xa9"')])
    history.add([ended(1, b'"other"'), ended(2)])

    assert msgspec.json.decode(history.get("job-001").output) == "nul \0 and é"
    assert history.get("job-002") and not history.get("job-003")


def test_pages_come_newest_first_with_no_job_missed_or_repeated(database):
    history = History(database)
    history.add([ended(n) for n in range(10)])

    seen, cursor = [], ""
    while cursor is not None:
        page = history.page("", "", None, cursor, limit=3)
        seen, cursor = seen + ids(page), page.next

    assert seen == list(range(9, -1, -1))
    with pytest.raises(InvalidRequest, match="cursor"):
        history.page("", "", None, "' OR 1=1 --", limit=3)


def test_pages_are_filtered_by_model_status_and_caller(database):
    history = History(database)
    history.add([ended(1), ended(2, model="n"), ended(3, status="failed"), ended(4, caller="web")])

    assert ids(history.page("n", "", None, "", 10)) == [2]
    assert ids(history.page("m", "failed", None, "", 10)) == [3]
    assert ids(history.page("", "", "web", "", 10)) == [4]


def test_the_oldest_jobs_go_when_too_old_or_too_many(database):
    history = History(database)
    history.add([ended(n, b'"' + b"x" * 10_000 + b'"') for n in range(10)])

    history.trim(ended_before=101, max_bytes=10**9)
    assert ids(history.page("", "", None, "", 10)) == [9, 8, 7, 6, 5, 4, 3, 2]
    history.trim(ended_before=0, max_bytes=35_000)
    assert ids(history.page("", "", None, "", 10)) == [9, 8, 7]


def test_a_responses_request_counts_towards_the_limit_with_its_job(database):
    history = History(database)
    history.add([ended(n) for n in range(4)])
    for n in range(5):
        history.responses.add(f"job-{n:03}", b"x" * 10_000)

    history.trim(ended_before=0, max_bytes=25_000)

    assert ids(history.page("", "", None, "", 10)) == [3, 2]
    assert sorted(history.responses.outside_history()) == ["job-000", "job-001", "job-004"]


@pytest.fixture(scope="module")
def api(shared_stack, postgres):
    shared_stack.add_puppet("echo")
    shared_stack.add_puppet("private", history=False)
    api = shared_stack.serve("--database-url", postgres.url, CELERIAC_RESULT_TTL_S="0.5").api
    api.await_ready("echo", "private")
    return api


def has_left_redis(stack, job_id):
    return eventually(lambda: not stack.redis.keys(f"*{job_id}"))


def test_a_result_that_has_left_redis_is_still_read_by_id(api, shared_stack):
    job = api.predict("echo", "kept").json()

    assert has_left_redis(shared_stack, job["id"])
    assert api.job(job["id"]) == job
    assert job in api.get("/v1/jobs?model=echo&status=succeeded").json()["jobs"]


def test_only_a_failed_job_keeps_its_input_and_can_be_retried(api, shared_stack, postgres):
    order = {"do": "raise", "name": "retried"}
    failed = api.predict("echo", order, params={"p": 1}).json()["job"]["id"]
    succeeded = api.predict("echo", 1).json()["id"]
    assert has_left_redis(shared_stack, failed) and has_left_redis(shared_stack, succeeded)

    retried = api.post(f"/v1/jobs/{failed}/retry").json()["id"]

    assert retried != failed
    assert api.ended(retried)["error"]["message"] == "ValueError: secret of retried"
    assert api.post(f"/v1/jobs/{succeeded}/retry").status_code == 422
    assert History(Database(postgres.url)).message(succeeded) is None


def test_without_history_a_success_lives_in_redis_only(api, shared_stack):
    job_id = api.predict("private", 1).json()["id"]

    assert has_left_redis(shared_stack, job_id)
    assert api.job(job_id)["code"] == "unknown_job"


def test_serving_goes_on_without_the_database_and_the_keeper_catches_up(
    api, shared_stack, postgres
):
    postgres.stop()
    try:
        job_id = api.predict("echo", "during").raise_for_status().json()["id"]
        assert api.get("/v1/jobs").status_code == 503
        assert shared_stack.redis.ttl(f"celery-task-meta-{job_id}") == -1
    finally:
        postgres.start()

    assert has_left_redis(shared_stack, job_id)
    assert api.job(job_id)["output"]["echo"] == "during"


def test_archived_results_and_old_idempotency_keys_leave_early_when_memory_is_short(stack):
    stack.add_puppet("echo")
    api = stack.serve().api
    stack.redis.config_set("maxmemory", "20mb")

    # Together the results would fill Redis. They come a few at a time, because a result can only
    # leave once it is in SQL, and a burst that outruns the keeper is rightly refused.
    jobs = []
    for letter in "abcdefghij":
        jobs += [api.predict("echo", letter * 400_000).raise_for_status().json() for _ in range(4)]
        eventually(lambda: not stack.redis.exists("celeriac:outcomes"))

    assert has_left_redis(stack, jobs[0]["id"])
    assert api.job(jobs[0]["id"]) == jobs[0]

    def submit(key):
        return api.submit("echo", 1, {"Idempotency-Key": key}).raise_for_status().json()["id"]

    old = submit("old")
    (old_key,) = stack.redis.keys("celeriac:idempotency:*")
    stack.redis.expire(old_key, 80_000)
    new = submit("new")
    for n in range(40):
        stack.redis.set(f"ballast {n}", b"x" * 200_000)

    eventually(lambda: not stack.redis.exists(old_key))
    stack.redis.config_set("maxmemory", "1gb")
    assert (submit("old") == old, submit("new") == new) == (False, True)
