"""Functions that turn a good reply into a broken one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from .messages import Reply, bytes_reply, json_reply


def html_page(status: int) -> Reply:
    page = f"<!DOCTYPE html><html><title>Error {status}</title><h1>Error {status}</h1></html>"
    return bytes_reply(status, page.encode(), "text/html")


def truncated(reply: Reply, *, silently: bool) -> Reply:
    half = reply.length // 2
    chunks = _first_bytes(half, reply.chunks)
    if silently:
        return replace(reply, chunks=chunks, length=half)
    return replace(reply, chunks=chunks, cut_short=True)


def corrupted(reply: Reply) -> Reply:
    def chunks() -> Iterator[bytes]:
        rest = iter(reply.chunks)
        if first := next(rest, b""):
            yield bytes([first[0] ^ 0xFF]) + first[1:]
        yield from rest

    return replace(reply, chunks=chunks())


def rewritten(reply: Reply, change: Callable[[Any], Any]) -> Reply:
    content = b"".join(reply.chunks)
    document = json.loads(content)
    returned = change(document)
    # If `change` edited the document, ignore what it returned. Otherwise
    # `lambda reply: reply.pop(...)` would send only the field that it removed.
    if returned is not None and document == json.loads(content):
        document = returned
    return replace(json_reply(reply.status, document), headers=reply.headers)


def _first_bytes(size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if size <= 0:
            return
        yield chunk[:size]
        size -= len(chunk)
