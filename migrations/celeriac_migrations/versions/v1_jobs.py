"""The history of ended jobs."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(128), primary_key=True),
        sa.Column("model", sa.String(100), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("finished_at", sa.Double, nullable=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
        sa.Column("output", sa.LargeBinary, nullable=False),
        sa.Column("message", sa.LargeBinary),
        sa.Column("size", sa.Integer, nullable=False),
    )
    op.create_index("jobs_by_time", "jobs", ["finished_at", "id"])
    op.create_index("jobs_by_model", "jobs", ["model", "status", "finished_at"])
