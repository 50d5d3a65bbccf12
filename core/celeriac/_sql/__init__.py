"""Everything that Celeriac keeps in SQL: SQLite by default, PostgreSQL by URL."""
