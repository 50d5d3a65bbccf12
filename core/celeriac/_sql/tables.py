"""The tables. A change here needs a migration in `celeriac_migrations`."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    text,
)

metadata = MetaData()

_WITH_CALLER: dict[str, Any] = dict.fromkeys(
    ("sqlite_where", "postgresql_where"), text("caller IS NOT NULL")
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", String(128), primary_key=True),
    Column("model", String(100), nullable=False),
    Column("caller", String(100)),
    Column("status", String(16), nullable=False),
    # Unix seconds. Retention counts from here, so a job that waited for days is kept as long.
    Column("finished_at", Double, nullable=False),
    # JSON: jobs.Record, the output, and as `message` a failed job's payload, or else the output
    # with a Celery client's tagged values, if it has any.
    Column("record", LargeBinary, nullable=False),
    Column("output", LargeBinary, nullable=False),
    Column("message", LargeBinary),
    Column("size", Integer, nullable=False),
    Index("jobs_by_time", "finished_at", "id"),
    # One for each mix of a list's filters. A list of any status merges a range for each.
    Index("jobs_by_status", "status", "finished_at"),
    Index("jobs_by_model", "model", "status", "finished_at"),
    Index("jobs_by_caller", "caller", "status", "finished_at", **_WITH_CALLER),
    Index("jobs_by_caller_model", "caller", "model", "status", "finished_at", **_WITH_CALLER),
)

# What a job doesn't keep of an OpenAI response: its request, as JSON, with its whole conversation.
responses = Table(
    "responses",
    metadata,
    Column("job_id", String(128), primary_key=True),
    Column("size", Integer, nullable=False),
    Column("request", LargeBinary, nullable=False),
)

# `DailyUsage`. The caller of jobs that came with no key is "".
usage = Table(
    "usage",
    metadata,
    Column("day", Date, primary_key=True),
    Column("caller", String(100), primary_key=True),
    Column("model", String(100), primary_key=True),
    Column("jobs", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("run_s", Double, nullable=False),
)

# The latest jobs that are in `usage`. `jobs` can't tell: some never reach it, and it is trimmed.
counted_jobs = Table(
    "counted_jobs",
    metadata,
    # SQLite numbers rows by itself only in a column of this exact type.
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String(128), nullable=False, unique=True),
)

# A revoked key keeps its row: that is what keeps the gateways closed after the last one.
api_keys = Table(
    "api_keys",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("name", String(100), nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("max_queued", Integer),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Column("weight", Integer, nullable=False, server_default="1"),
    Column("max_priority", String(16)),
)

# What `/v1/files` lists. The content is in the file store.
files = Table(
    "files",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("caller", String(100)),
    Column("filename", String(255), nullable=False),
    Column("purpose", String(32), nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    # Deleting a file sets this to 0. Its row and content stay while a batch or a job needs it.
    Column("expires_at", Double, nullable=False),
    Column("digest", String(32), nullable=False),
    Index("files_by_caller", "caller", "id"),
    Index("files_by_expiry", "expires_at"),
)

# A job's claim on a file of its input: until it ends, or if it fails, for as long as it is kept.
file_uses = Table(
    "file_uses",
    metadata,
    Column("file_id", String(64), primary_key=True),
    Column("job_id", String(128), primary_key=True),
    Column("created_at", Double, nullable=False),
    Index("file_uses_by_job", "job_id"),
)

# `batches.Batch` explains the columns.
batches = Table(
    "batches",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("caller", String(100)),
    Column("weight", Integer, nullable=False),
    Column("max_queued", Integer),
    Column("endpoint", String(64), nullable=False),
    Column("input_file_id", String(64), nullable=False),
    Column("input_owner", String(100)),
    Column("input_size", BigInteger, nullable=False),
    Column("metadata", LargeBinary, nullable=False),
    Column("keep_output_s", Double, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("status", String(16), nullable=False),
    Column("model", String(100)),
    Column("spec", LargeBinary),
    Column("total", Integer, nullable=False),
    Column("completed", Integer, nullable=False),
    Column("failed", Integer, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("errors", LargeBinary),
    Column("output_file_id", String(64)),
    Column("error_file_id", String(64)),
    Column("in_progress_at", Double),
    Column("finalizing_at", Double),
    Column("cancelling_at", Double),
    Column("ended_at", Double),
    Column("lease", String(32)),
    Column("lease_ends_at", Double, nullable=False),
    Index("batches_by_caller", "caller", "id"),
    Index("batches_by_end", "ended_at"),
)

# A running batch's results: the next part of its output file and of its error file.
batch_parts = Table(
    "batch_parts",
    metadata,
    Column("batch_id", String(64), primary_key=True),
    # The count of lines that have a result, with this part's.
    Column("lines", Integer, primary_key=True),
    Column("output", LargeBinary, nullable=False),
    Column("error", LargeBinary, nullable=False),
)
