"""Examines Redis, the database and the file store. It leaves what they hold as it was."""

import uuid
from contextlib import closing
from importlib.resources import files

from celeriac._queue.blocking_connection import BlockingConnection
from celeriac._queue.files import FileStore
from celeriac._queue.startup import examine
from celeriac._settings import Settings
from celeriac.errors import ConfigError, StoreUnavailable
from celeriac_workers.doctor.diagnosis import Finding


def examine_redis(settings: Settings) -> list[Finding]:
    problems: list[str] = []
    remedy = "Check that it runs, and CELERIAC_REDIS_URL."
    try:
        with closing(BlockingConnection(settings.redis)) as redis:
            problems += redis.run(examine(redis))
            if b"role:slave" in redis.run(redis.command("INFO", "replication")):
                problems.append("That address is a replica. Use the primary's, or sentinel://.")
            else:
                remedy = "Give it space on its disk"
                remedy += ", and a running replica." if redis.needs_replica else "."
                redis.run(redis.check_storage())
    except (ConfigError, StoreUnavailable) as error:
        problems.append(_failure("Redis", error, remedy).text)
    fit = "Fit, and its replica keeps up." if settings.durability == "replica" else "Fit."
    return [Finding("Redis", it, is_problem=True) for it in problems] or [Finding("Redis", fit)]


def examine_database(settings: Settings) -> Finding:
    from alembic.migration import MigrationContext
    from alembic.script import ScriptDirectory

    from celeriac._sql.database import Database

    try:
        database = Database(settings.database)
        if database.is_missing:
            return Finding("Database", "A SQLite file, which is made at the first start.")
        with database.transaction() as connection:
            stored = MigrationContext.configure(connection).get_current_revision()
    except (ConfigError, StoreUnavailable) as error:
        return _failure("Database", error, "Check that it runs, and CELERIAC_DATABASE_URL.")
    scripts = ScriptDirectory(str(files("celeriac_migrations")))
    known = [script.revision for script in scripts.walk_revisions()]
    if stored == known[0]:
        return Finding("Database", "Fit.")
    if stored is None or stored in known:
        text = "Its tables are missing or out of date. Run `celeriac migrate`."
    else:
        text = "It was written by a later Celeriac. Upgrade Celeriac."
    return Finding("Database", text, is_problem=True)


def examine_files(settings: Settings) -> Finding:
    try:
        if (store := FileStore.at(settings.files_url)) is None:
            return Finding("File store", "None is set. Files need CELERIAC_FILES_URL, or `serve`.")
        # It is named as a job's file, so the keeper deletes it if this process can't.
        name = store.write(None, str(uuid.uuid4()), [b"doctor"])
        store.read_whole(None, name)
        store.delete(None, name)
    except (ConfigError, StoreUnavailable, FileNotFoundError) as error:
        remedy = "Check CELERIAC_FILES_URL, that this user may write there, and that it has space."
        return _failure("File store", error, remedy)
    return Finding("File store", "Fit.")


def _failure(subject: str, error: Exception, remedy: str) -> Finding:
    if isinstance(error, ConfigError):
        return Finding(subject, str(error), is_problem=True)
    cause = str(error.__cause__ or "").partition("\n")[0].rstrip(".")
    text = f"{str(error).rstrip('.')}{cause and ': '}{cause}. {remedy}"
    return Finding(subject, text, is_problem=True)
