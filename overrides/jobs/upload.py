"""
Uploads.

A file's URL is part of every request that uses it, so a new URL would mean a new purchase. The
ledger therefore remembers each URL, under the SHA-256 digest of the content:

    {"version": 2, "urls": {content type or extension: URL}}

A record of version 1 has a single `url`, and does not say which type it was uploaded with.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import httpx

from ..errors import SumeError, TransferError
from ..runtime.call import UNSET, Call, dig
from ..session import Session
from ..transport.api import USER_AGENT, Api
from ..transport.exchange import send
from ..transport.failures import as_text, describe_transfer_error
from ..transport.flow import Flow, Sleep, block, closing, queue
from ..transport.retries import Retries
from ..transport.settings import secure_url
from . import routes
from .upload_source import Content, content_type_of, extension, file_name, open_content
from .upload_source import Uploadable as Uploadable


def upload(
    session: Session,
    source: Uploadable,
    content_type: str | None,
    filename: str | None,
    refresh: bool,
) -> Flow[str]:
    files = ExitStack()

    def steps() -> Flow[str]:
        name = file_name(source, filename)
        content = yield from block(lambda: open_content(source, files))
        media_type = yield from block(lambda: content_type_of(name, content_type))
        # Two machines may guess different types for one extension, and must still share the URL.
        labels = [media_type] if content_type else [extension(name), media_type]

        record = yield from session.use_ledger(lambda ledger: ledger.get_upload(content.digest))
        known = _find_url(record, labels)
        if known and not refresh:
            return known

        fields = {"content_type": media_type, "size_bytes": content.size, "filename": name or UNSET}
        url = yield from queue(_put(session.api, content, fields), "files")
        record = yield from session.use_ledger(
            lambda ledger: ledger.update_upload(
                content.digest, lambda current: _add_url(current, labels, url, instead_of=known)
            )
        )
        return _find_url(record, labels) or url

    return closing(files, steps())


def _find_url(record: dict[str, Any] | None, labels: list[str]) -> str | None:
    if record is None:
        return None
    if "urls" not in record:  # version 1 has no type; reuse its URL, as a new one could cost money
        return as_text(record["url"])
    return next((record["urls"][label] for label in labels if label in record["urls"]), None)


def _add_url(
    record: dict[str, Any] | None, labels: list[str], url: str, *, instead_of: str | None
) -> dict[str, Any]:
    """Return the record with `url` in it, unless another worker has recorded a URL first."""
    if record and _find_url(record, labels) not in (None, instead_of):
        return record
    urls = {
        label: url if old == instead_of else old
        for label, old in (record or {}).get("urls", {}).items()
    }
    return {"version": 2, "urls": dict.fromkeys(labels, url) | urls}


def _put(api: Api, content: Content, fields: dict[str, object]) -> Flow[str]:
    """Send the file, to a new upload URL on each try. No error shows that URL, as it is secret."""
    retries = Retries(api.max_retries)
    while True:
        ticket = dig((yield from api.json(Call(routes.UPLOAD_URL, body=fields))), "data")
        request, public_url = _read_ticket(api, ticket, content)
        try:
            response = yield from send(request, is_upload=True)
        except SumeError:
            raise
        except Exception as error:
            problem, advice = describe_transfer_error(error, "upload")
        else:
            if response.is_success:
                return public_url
            problem, advice = f"status {response.status_code}", "Try again later."
        if (pause := retries.pause()) is None:
            raise TransferError(
                f"The upload to {request.url.host} failed ({problem}). Nothing was bought. {advice}"
            )
        yield Sleep(pause)


def _read_ticket(api: Api, ticket: Any, content: Content) -> tuple[httpx.Request, str]:
    """Return the request that uploads the file, and the URL that the file will then have."""
    url, public_url = secure_url(dig(ticket, "upload_url")), as_text(dig(ticket, "public_url"))
    if url is None or public_url is None:
        raise TransferError("Sume gave no https URL to upload to. Try again later.")
    headers = httpx.Headers({"Host": url.netloc.decode(), "User-Agent": USER_AGENT})
    try:
        given = dict(ticket.get("upload_headers") or {})
        headers.update({name: str(value) for name, value in given.items()})
    except (TypeError, ValueError):
        raise TransferError("Sume gave invalid upload headers. Try again later.") from None
    headers["Content-Length"] = str(content.size)
    method = as_text(ticket.get("upload_method")) or "PUT"
    request = httpx.Request(
        method, url, headers=headers, stream=content, extensions=api.timeout_extensions()
    )
    return request, public_url
