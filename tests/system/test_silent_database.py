"""A PostgreSQL that stops answering without closing its connections."""

import signal

import psutil
import pytest

from celeriac._sql.api_keys import all_keys, create_key, revoke_key
from celeriac._sql.database import Database
from celeriac.errors import StoreUnavailable
from tests.harness import eventually
from tests.postgres import start_postgres


@pytest.fixture
def postgres(stack):
    server = start_postgres(stack)
    stack.environment["CELERIAC_DATABASE_URL"] = server.url
    stack.add_puppet("echo")
    stack.start_redis()
    stack.migrate()
    return server


@pytest.fixture
def silence(postgres):
    """Freezes the server's side of the connections that are open now."""
    frozen = []

    def freeze():
        for process in postgres.descendants():
            if "postgres: celeriac " in " ".join(process.cmdline()):
                process.suspend()
                frozen.append(process)
        assert frozen

    yield freeze
    for process in filter(psutil.Process.is_running, frozen):
        process.send_signal(signal.SIGCONT)


def status_with(api, key):
    return api.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code


def test_a_statement_times_out_and_the_next_gets_a_new_connection(postgres, silence):
    database = Database(postgres.url, timeout_s=0.3)
    database.migrate()

    with pytest.raises(StoreUnavailable) as raised, database.transaction() as connection:
        silence()
        connection.exec_driver_sql("SELECT 1")

    assert "didn't answer in 0.3 s" in str(raised.value.__cause__)
    assert all_keys(database) == []


def test_a_gateway_leaves_a_silent_connection_and_hears_of_a_revocation(stack, postgres, silence):
    key = create_key(Database(postgres.url), "web", False, None)
    api = stack.gateway().api
    assert status_with(api, key) == 200

    silence()
    revoke_key(Database(postgres.url), "web")

    eventually(lambda: status_with(api, key) == 401)


def test_a_gateway_that_cannot_reach_the_database_hears_of_it_from_redis(stack, postgres):
    database = Database(postgres.url)
    key = create_key(database, "web", False, None)
    with database.transaction() as connection:
        connection.exec_driver_sql("CREATE ROLE gateway SUPERUSER LOGIN")
    gateway = stack.gateway(CELERIAC_DATABASE_URL=postgres.url.replace("celeriac@", "gateway@"))
    with database.transaction() as connection:
        connection.exec_driver_sql("ALTER ROLE gateway NOLOGIN")
    with database.transaction() as connection:
        connection.exec_driver_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'gateway'"
        )
    eventually(lambda: "The database is unavailable" in gateway.log())
    assert status_with(gateway.api, key) == 200

    revoked = stack.run("keys", "revoke", "web")

    assert (revoked.returncode, revoked.stderr) == (0, "")
    eventually(lambda: status_with(gateway.api, key) == 401)
    assert gateway.log().count("The database is unavailable") == 1


def test_a_keeper_without_its_database_says_so_in_its_heartbeat(stack, postgres):
    heartbeat = stack.folder / "heartbeat"
    stack.keeper(CELERIAC_HEARTBEAT_FILE=str(heartbeat), CELERIAC_RETENTION_S="0.5")
    eventually(lambda: heartbeat.read_text() == "ready\n")

    postgres.stop()
    eventually(lambda: heartbeat.read_text() == "not ready\n")
    postgres.start()

    eventually(lambda: heartbeat.read_text() == "ready\n")
