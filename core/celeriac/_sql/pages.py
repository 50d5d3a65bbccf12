"""Lists of a caller's rows, paged by ids that sort as they were made."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select, Table, select


@dataclass(frozen=True)
class Paging:
    limit: int
    after: str = ""
    newest_first: bool = True


def owned_by(table: Table, caller: str | None) -> Select[Any]:
    """None stands for all callers."""
    return select(table) if caller is None else select(table).where(table.c.caller == caller)


def page_of(table: Table, caller: str | None, paging: Paging) -> Select[Any]:
    """It has one row more than the limit if there is a next page."""
    query, id = owned_by(table, caller), table.c.id
    if paging.after:
        query = query.where(id < paging.after if paging.newest_first else id > paging.after)
    return query.order_by(id.desc() if paging.newest_first else id).limit(paging.limit + 1)
