"""Uploads. A file's URL is part of each request that uses it, so one content keeps one URL."""

from __future__ import annotations

import hashlib
import io
import mimetypes
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import IO, TypeAlias

import httpx

from ..errors import InputError, TransferError
from ..runtime.call import UNSET, Call, dig
from ..session import Session
from ..transport.api import USER_AGENT
from ..transport.exchange import send
from ..transport.failures import as_text
from ..transport.flow import Flow, Sleep, block, queue
from ..transport.retries import Retries
from ..transport.settings import secure_url
from . import routes

Uploadable: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes]"

MAX_BYTES = 2 * 2**30
_CHUNK = 2**20


class _Content(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A file, streamed from its start each time it is sent."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        if not 0 < self.size <= MAX_BYTES:
            raise InputError(f"Sume takes files of 1 byte to 2 GiB, and this has {self.size:,}.")
        self.digest = ""
        for _ in self:
            pass

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        digest, left = hashlib.sha256(), self.size
        while left and (chunk := self._file.read(min(_CHUNK, left))):
            digest.update(chunk)
            left -= len(chunk)
            yield chunk
        if left or self.digest not in ("", digest.hexdigest()):
            raise TransferError("The file changed during the upload. Finish writing it first.")
        self.digest = digest.hexdigest()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        import asyncio

        chunks = iter(self)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk


def upload(
    session: Session,
    source: Uploadable,
    content_type: str | None,
    filename: str | None,
    refresh: bool,
) -> Flow[str]:
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if filename is None and isinstance(path, str | os.PathLike):
        filename = os.path.basename(path)
    with ExitStack() as files:
        content = yield from block(lambda: _Content(_open(source, files)))
        request = {
            "content_type": _content_type(content_type, filename),
            "size_bytes": content.size,
            "filename": filename or UNSET,
        }
        known = yield from session.use_ledger(lambda ledger: ledger.uploaded(content.digest))
        if known and not refresh:
            return known
        url = yield from queue(_put(session, content, request), "files")
    return (
        yield from session.use_ledger(
            lambda ledger: ledger.remember_upload(content.digest, url, instead_of=known)
        )
    )


def _open(source: Uploadable, files: ExitStack) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        if "://" in os.fspath(source):  # not quoted, for it may be presigned
            raise InputError("upload takes a local file. Pass a URL straight to the call.")
        try:
            source = files.enter_context(open(os.path.expanduser(source), "rb"))  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise InputError(f"The file cannot be read ({error}). Check its path.") from None
    if not hasattr(source, "read") or not isinstance(source.read(0), bytes):
        raise InputError("upload takes a path, bytes, or a file opened with 'rb'.")
    if source.seekable():
        return source
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, copy)  # a pipe can be read only once
    return copy


def _content_type(given: str | None, filename: str | None) -> str:
    name = (filename or "").strip().lower()
    # Python knows WebP only from 3.13.
    found = given or ("image/webp" if name.endswith(".webp") else mimetypes.guess_type(name)[0])
    if not found:
        raise InputError("The file's type is not known. Pass content_type=, such as 'image/png'.")
    return found.strip().lower()


def _put(session: Session, content: _Content, request: dict[str, object]) -> Flow[str]:
    """Upload to a fresh URL each time. That URL is a secret, so no error shows it."""
    api, retries = session.api, Retries(session.api.max_retries)
    while True:
        ticket = dig((yield from api.json(Call(routes.UPLOAD_URL, body=request))), "data")
        url, public_url = secure_url(dig(ticket, "upload_url")), as_text(dig(ticket, "public_url"))
        if url is None or public_url is None:
            raise TransferError("Sume gave no https URL to upload to. Try again later.")
        given = ticket.get("upload_headers") or {}
        headers = httpx.Headers({"Host": url.netloc.decode(), "User-Agent": USER_AGENT})
        headers.update({name: str(value) for name, value in given.items()})
        headers["Content-Length"] = str(content.size)
        method = as_text(ticket.get("upload_method")) or "PUT"
        put = httpx.Request(method, url, headers=headers, stream=content, extensions=api.limits())
        try:
            response = yield from send(put, is_upload=True)
            if response.is_success:
                return public_url
            fault = f"status {response.status_code}"
        except httpx.RequestError as error:
            fault = type(error).__name__
        if (pause := retries.pause()) is None:
            raise TransferError(
                f"The upload to {url.host} failed ({fault}). Nothing was bought; try again."
            )
        yield Sleep(pause)
