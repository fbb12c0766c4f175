"""Replies that arrive in parts: the pages of a list, and the chunks of a stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import httpx

from ..errors import UnexpectedReplyError
from ..runtime.call import Call, Operation, Paging, dig
from .api import Api, logger
from .exchange import Body
from .failures import no_reply
from .flow import Flow, T

#: A list is treated as endless after this many pages in all, or this many in a row with nothing
#: new.
MAX_PAGES = 100_000
MAX_PAGES_WITHOUT_PROGRESS = 100


class Pages(Generic[T]):
    def __init__(self, api: Api, call: Call, paging: Paging, parse: Callable[[Any], T]) -> None:
        self._api = api
        self._call: Call | None = call
        self._paging = paging
        self._parse = parse
        self._cursors = {str(dig(call.query, paging.parameter))}
        self._last: list[Any] = []
        self._page_hashes = {hash(repr([]))}
        self._pages_without_progress = 0

    def more(self) -> Flow[list[T] | None]:
        if (call := self._call) is None:
            return None
        self._check_progress(call)
        items, cursor = yield from self._api.fetch(call, self._read)
        self._call = None
        if cursor and str(cursor) in self._cursors:
            logger.warning("%s repeated a cursor, so the list stops here.", call.operation)
            items = [item for item in items if item not in self._last]
        elif cursor:
            self._cursors.add(str(cursor))
            self._call = call._replace(query={**(call.query or {}), self._paging.parameter: cursor})
        self._last = items
        page_hash = hash(repr(items))
        is_new = page_hash not in self._page_hashes
        self._pages_without_progress = 0 if is_new else self._pages_without_progress + 1
        self._page_hashes.add(page_hash)
        return [self._parse(item) for item in items]

    def _check_progress(self, call: Call) -> None:
        """Raise instead of stopping quietly, so that nobody takes a part for the whole list."""
        if self._pages_without_progress >= MAX_PAGES_WITHOUT_PROGRESS:
            problem = f"{MAX_PAGES_WITHOUT_PROGRESS} pages in a row that were empty or repeated"
        elif len(self._cursors) > MAX_PAGES:
            problem = f"{MAX_PAGES:,} pages"
        else:
            return
        raise UnexpectedReplyError(
            f"{call.operation} sent {problem}, and its list has not ended. Narrow the list with "
            "a filter, or try again later.",
            status_code=200,
        )

    def _read(self, response: httpx.Response) -> tuple[list[Any], Any]:
        page = response.json()
        items = dig(page, *self._paging.items)
        if not isinstance(items, list):
            raise ValueError("not a page")
        return items, dig(page, *self._paging.cursor)


class Chunks:
    def __init__(self, operation: Operation, response: httpx.Response) -> None:
        self._operation = operation
        self._body = Body(response)

    def more(self) -> Flow[list[bytes] | None]:
        try:
            chunk = yield from self._body.read()
        except Exception as error:
            raise no_reply(self._operation, error, may_have_sent=True).error from error
        if chunk is None:
            return None
        return [chunk] if chunk else []
