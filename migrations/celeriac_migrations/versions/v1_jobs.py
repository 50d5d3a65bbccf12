"""The history of ended jobs, and API keys."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(128), primary_key=True),
        sa.Column("model", sa.String(100), nullable=False),
        sa.Column("caller", sa.String(100)),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("finished_at", sa.Double, nullable=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
        sa.Column("output", sa.LargeBinary, nullable=False),
        sa.Column("message", sa.LargeBinary),
        sa.Column("size", sa.Integer, nullable=False),
    )
    op.create_index("jobs_by_time", "jobs", ["finished_at", "id"])
    op.create_index("jobs_by_model", "jobs", ["model", "status", "finished_at"])
    op.create_index("jobs_by_caller", "jobs", ["caller", "finished_at"])
    op.create_table(
        "api_keys",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("name", sa.String(100), nullable=False),
        sa.Column("admin", sa.Boolean, nullable=False),
        sa.Column("max_queued", sa.Integer),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
    )
