"""
Sume's catalog of models. It gives the model id to estimate for a slug, or for a route that has no
`model` field.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, TypeAlias

import httpx

from ..errors import APIConnectionError, APIError
from ..runtime.call import Call, Operation, dig
from ..runtime.encoding import PLACEHOLDER
from ..session import Session
from ..transport import routes
from ..transport.flow import Flow
from ..transport.settings import as_text, read_json

#: How many seconds a client keeps the catalog before it reads it again.
MAX_AGE = 600

Row: TypeAlias = dict[str, Any]


class Catalog:
    """One client's copy. It is empty until `read_catalog` has filled it."""

    #: One row for each model, as Sume gave it.
    rows: Sequence[Row] = ()
    expires_at = 0.0

    def find(self, model: str) -> Row | None:
        """Return the row that has this id or, failing that, this slug."""
        found = (row for field in ("id", "slug") for row in self.rows if row.get(field) == model)
        return next(found, None)

    def for_route(self, operation: Operation) -> list[Row]:
        """Return the rows whose `capabilities.routes` name this route."""
        wanted = _comparable(str(operation))
        return [row for row in self.rows if wanted in map(_comparable, _routes(row))]


def read_catalog(session: Session) -> Flow[Catalog]:
    """Give the catalog. If Sume cannot be asked, give an older copy, or raise if there is none."""
    catalog = session.shared(Catalog)
    if time.monotonic() < catalog.expires_at:
        return catalog
    try:
        # With an older copy at hand, a paid call need not wait for retries.
        rows = yield from session.api.fetch(Call(routes.CATALOG), _parse, retry=not catalog.rows)
    except (APIError, APIConnectionError):
        if not catalog.rows:
            raise
        return catalog
    if rows:  # an empty one is not worth keeping: the next call may get a real one
        catalog.rows, catalog.expires_at = rows, time.monotonic() + MAX_AGE
    return catalog


def _parse(response: httpx.Response) -> list[Row]:
    reply = read_json(response.content)
    if reply is None:
        raise ValueError("the reply is not JSON")
    rows = dig(reply, "data", "models")
    return [row for row in rows if as_text(dig(row, "id"))] if isinstance(rows, list) else []


def _routes(row: Row) -> list[str]:
    listed = dig(row, "capabilities", "routes")
    return [route for route in listed if as_text(route)] if isinstance(listed, list) else []


def _comparable(route: str) -> list[str]:
    return PLACEHOLDER.sub("{}", route).lower().rstrip("/").split()
