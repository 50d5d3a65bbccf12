"""Uploaded files, OpenAI's batches, and indexes for filtered lists of jobs."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_index("jobs_by_status", "jobs", ["status", "finished_at"])
    op.drop_index("jobs_by_caller", "jobs")
    has_caller = sa.text("caller IS NOT NULL")
    for columns in (["caller"], ["caller", "model"]):
        op.create_index(
            f"jobs_by_{'_'.join(columns)}",
            "jobs",
            [*columns, "status", "finished_at"],
            sqlite_where=has_caller,
            postgresql_where=has_caller,
        )
    op.create_table(
        "files",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("caller", sa.String(100)),
        sa.Column("filename", sa.String(255), nullable=False),
        sa.Column("purpose", sa.String(32), nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("digest", sa.String(32), nullable=False),
    )
    op.create_index("files_by_caller", "files", ["caller", "id"])
    op.create_index("files_by_expiry", "files", ["expires_at"])
    op.create_table(
        "file_uses",
        sa.Column("file_id", sa.String(64), primary_key=True),
        sa.Column("job_id", sa.String(128), primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_index("file_uses_by_job", "file_uses", ["job_id"])
    op.create_table(
        "batches",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("caller", sa.String(100)),
        sa.Column("weight", sa.Integer, nullable=False),
        sa.Column("max_queued", sa.Integer),
        sa.Column("endpoint", sa.String(64), nullable=False),
        sa.Column("input_file_id", sa.String(64), nullable=False),
        sa.Column("input_owner", sa.String(100)),
        sa.Column("input_size", sa.BigInteger, nullable=False),
        sa.Column("metadata", sa.LargeBinary, nullable=False),
        sa.Column("keep_output_s", sa.Double, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("model", sa.String(100)),
        sa.Column("spec", sa.LargeBinary),
        sa.Column("total", sa.Integer, nullable=False),
        sa.Column("completed", sa.Integer, nullable=False),
        sa.Column("failed", sa.Integer, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("errors", sa.LargeBinary),
        sa.Column("output_file_id", sa.String(64)),
        sa.Column("error_file_id", sa.String(64)),
        sa.Column("in_progress_at", sa.Double),
        sa.Column("finalizing_at", sa.Double),
        sa.Column("cancelling_at", sa.Double),
        sa.Column("ended_at", sa.Double),
        sa.Column("lease", sa.String(32)),
        sa.Column("lease_ends_at", sa.Double, nullable=False),
    )
    op.create_index("batches_by_caller", "batches", ["caller", "id"])
    op.create_index("batches_by_end", "batches", ["ended_at"])
    op.create_table(
        "batch_parts",
        sa.Column("batch_id", sa.String(64), primary_key=True),
        sa.Column("lines", sa.Integer, primary_key=True),
        sa.Column("output", sa.LargeBinary, nullable=False),
        sa.Column("error", sa.LargeBinary, nullable=False),
    )
