"""The tables. A change here needs a migration in `celeriac_migrations`."""

from sqlalchemy import Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, String, Table

metadata = MetaData()

jobs = Table(
    "jobs",
    metadata,
    Column("id", String(128), primary_key=True),
    Column("model", String(100), nullable=False),
    Column("caller", String(100)),
    Column("status", String(16), nullable=False),
    # Unix seconds. Retention counts from here, so a job that waited for days is kept as long.
    Column("finished_at", Double, nullable=False),
    # JSON: jobs.Record, the output, and for a failed job only, its payload.
    Column("record", LargeBinary, nullable=False),
    Column("output", LargeBinary, nullable=False),
    Column("message", LargeBinary),
    Column("size", Integer, nullable=False),
    Index("jobs_by_time", "finished_at", "id"),
    Index("jobs_by_model", "model", "status", "finished_at"),
    Index("jobs_by_caller", "caller", "finished_at"),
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
