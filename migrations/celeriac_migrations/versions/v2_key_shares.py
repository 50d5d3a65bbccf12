"""An API key's share of a busy model, and its highest priority."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("api_keys", sa.Column("weight", sa.Integer, nullable=False, server_default="1"))
    op.add_column("api_keys", sa.Column("max_priority", sa.String(16)))
