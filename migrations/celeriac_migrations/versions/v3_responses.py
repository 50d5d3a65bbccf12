"""The requests of OpenAI's stored responses."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "responses",
        sa.Column("job_id", sa.String(128), primary_key=True),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("request", sa.LargeBinary, nullable=False),
    )
