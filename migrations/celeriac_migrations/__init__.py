"""Alembic migrations of the SQL history."""
