"""Usage by day, API key and model, beginning with the jobs that history still has."""

import json
from collections import Counter, defaultdict
from datetime import UTC, date, datetime

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"

_ROWS_AT_ONCE = 10_000


def upgrade() -> None:
    usage = op.create_table(
        "usage",
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("caller", sa.String(100), primary_key=True),
        sa.Column("model", sa.String(100), primary_key=True),
        sa.Column("jobs", sa.BigInteger, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("run_s", sa.Double, nullable=False),
    )
    op.create_table(
        "counted_jobs",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String(128), nullable=False, unique=True),
    )
    op.bulk_insert(usage, _usage_in_history())
    # A keeper may have stored the latest of them and not yet told Redis.
    op.execute(
        "INSERT INTO counted_jobs (id) SELECT id FROM jobs ORDER BY finished_at DESC LIMIT 100000"
    )


def _usage_in_history() -> list[dict[str, object]]:
    sums: dict[tuple[date, str, str], Counter[str]] = defaultdict(Counter)
    query = sa.text("SELECT finished_at, caller, model, record FROM jobs")
    rows = op.get_bind().execute(query.execution_options(yield_per=_ROWS_AT_ONCE))
    for finished_at, caller, model, stored in rows:
        record, day = json.loads(stored), datetime.fromtimestamp(finished_at, UTC).date()
        run_s = max(0, finished_at - (record.get("started_at") or finished_at))
        tokens = record.get("usage") or {"input_tokens": 0, "output_tokens": 0}
        share_s = run_s / (record.get("batch_size") or 1)
        sums[day, caller or "", model].update(tokens | {"jobs": 1, "run_s": share_s})
    return [
        {"day": day, "caller": caller, "model": model, **totals}
        for (day, caller, model), totals in sums.items()
    ]
