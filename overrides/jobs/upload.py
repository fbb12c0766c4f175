"""
Uploads.

A file's URL is part of every request that uses it, so a new URL would mean a new purchase. The
ledger therefore remembers each URL, under the SHA-256 digest of the content:

    {"version": 2, "urls": {content type or extension: URL}}

A record of version 1 has a single `url`, and does not say which type it was uploaded with.
"""

from __future__ import annotations

import hashlib
import inspect
import io
import mimetypes
import os
import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import IO, Any, Protocol, TypeAlias

import httpx

from ..errors import InputError, SumeError, TransferError
from ..runtime.call import UNSET, Call, dig
from ..runtime.public import public
from ..session import Session
from ..transport import routes
from ..transport.api import USER_AGENT, Api
from ..transport.exchange import send
from ..transport.failures import failed_transfer, transferring
from ..transport.flow import Block, Flow, block, closing, queue
from ..transport.settings import as_text, secure_url, tidy

MAX_BYTES = 2 * 2**30
_CHUNK = 2**20


@public()
class Readable(Protocol):
    """A binary file, or any other object with `read()`."""

    def read(self, size: int, /) -> bytes: ...


Uploadable: TypeAlias = "str | os.PathLike[str] | bytes | Readable"


def upload(
    session: Session,
    source: Uploadable,
    content_type: str | None,
    filename: str | None,
    refresh: bool,
) -> Flow[str]:
    files = ExitStack()

    def steps() -> Flow[str]:
        name = _file_name(source, filename)
        content = yield from block(lambda: _open_content(source, files))
        media_type = yield from block(lambda: _content_type_of(name, content_type))
        # Two machines may guess different types for one extension, and must still share the URL.
        labels = [media_type] if content_type else [_extension(name), media_type]

        record = yield from session.use_ledger(lambda ledger: ledger.get_upload(content.digest))
        known = _find_url(record, labels)
        if known and not refresh:
            return known

        fields = {"content_type": media_type, "size_bytes": content.size, "filename": name or UNSET}
        url = yield from session.api.transfer(lambda: _put(session.api, content, fields))
        record = yield from session.use_ledger(
            lambda ledger: ledger.update_upload(
                content.digest, lambda current: _add_url(current, labels, url, instead_of=known)
            )
        )
        return _find_url(record, labels) or url

    # A file is opened only in its turn, because a process may have only so many open.
    return queue(closing(steps(), Block(files.close)), "files")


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
    """Send the file to a new upload URL. No error shows that URL, as it is secret."""
    ticket = dig((yield from api.json(Call(routes.UPLOAD_URL, body=fields))), "data")
    url, public_url = secure_url(dig(ticket, "upload_url")), as_text(dig(ticket, "public_url"))
    if url is None or public_url is None:
        raise failed_transfer("The upload", "Sume gave no https URL to upload to")
    headers = httpx.Headers({"Host": url.netloc.decode(), "User-Agent": USER_AGENT})
    try:
        given = dict(ticket.get("upload_headers") or {})
        headers.update({name: str(value) for name, value in given.items()})
    except (TypeError, ValueError):
        raise failed_transfer("The upload", "Sume gave invalid upload headers") from None
    headers["Content-Length"] = str(content.size)
    method = as_text(ticket.get("upload_method")) or "PUT"
    request = httpx.Request(
        method, url, headers=headers, stream=content, extensions=api.timeout_extensions()
    )
    what = f"The upload to {url.host}"
    with transferring(what):
        response = yield from send(request, is_upload=True)
    if not response.is_success:
        raise failed_transfer(what, f"status {response.status_code}")
    return public_url


class Content(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A file as a request body. Each send reads it from the start."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        if not 0 < self.size <= MAX_BYTES:
            has = "is larger" if self.size else "is empty"
            raise InputError(f"Sume accepts files of 1 byte to 2 GiB, and this one {has}.")
        self.digest = ""
        for _ in self:  # the first pass computes the digest
            pass

    def __iter__(self) -> Iterator[bytes]:
        digest, left = hashlib.sha256(), self.size
        try:
            self._file.seek(0)
            while left and (chunk := self._file.read(min(_CHUNK, left))):
                digest.update(chunk)
                left -= len(chunk)
                yield chunk
        except Exception as error:  # it must not look like a network error
            raise TransferError(
                f"The file cannot be read ({error}). Keep it open until the upload ends."
            ) from error
        if left or self.digest not in ("", digest.hexdigest()):
            raise TransferError("The file changed during the upload. Finish writing it first.")
        self.digest = digest.hexdigest()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        import asyncio

        chunks = iter(self)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk


def _open_content(source: Uploadable, files: ExitStack) -> Content:
    """Open `source` and compute its digest. This blocks. `files` closes what it opens."""
    if isinstance(source, bytes | bytearray | memoryview):
        return Content(io.BytesIO(source))
    stream = _open_path(source, files) if isinstance(source, str | os.PathLike) else source
    try:
        return Content(_seekable(stream, files))
    except SumeError:
        raise
    except Exception as error:
        raise InputError(
            f"The file cannot be read ({type(error).__name__}: {error}). Pass its path, its bytes, "
            "or a file that is still open with 'rb'."
        ) from error


def _open_path(source: str | os.PathLike[str], files: ExitStack) -> IO[bytes]:
    path = os.fsdecode(source)
    # These two messages leave out the value, which may be a presigned URL or very long.
    if "://" in path:
        raise InputError("upload takes a local file. Pass a URL straight to the call.")
    if re.match(r"\s*data:[\w.+-]+/[^,]*,", path, re.IGNORECASE):
        raise InputError("upload does not take a data: URL. Decode it, and pass the bytes.")
    try:
        return files.enter_context(open(os.path.expanduser(path), "rb"))
    except (OSError, ValueError) as error:
        raise InputError(f"The file cannot be read ({error!s:.300}). Check its path.") from None


def _seekable(stream: Any, files: ExitStack) -> Any:
    """Return `stream`, or a temporary copy if it can be read only once, like a pipe."""
    if inspect.iscoroutinefunction(getattr(stream, "read", None)):
        raise InputError(
            "upload cannot use an async read(). Pass the bytes, the path, or the ordinary file "
            "inside it, such as UploadFile.file."
        )
    if not hasattr(stream, "read") or not isinstance(stream.read(0), bytes | bytearray):
        raise InputError("upload takes a path, bytes, or a file opened with 'rb'.")
    if hasattr(stream, "seekable") and stream.seekable():
        return stream
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while copy.tell() <= MAX_BYTES and (chunk := stream.read(_CHUNK)) != b"":
        copy.write(chunk)
    return copy


def _file_name(source: Uploadable, given: str | None) -> str:
    """Return the name to tell Sume, which is empty if the source has none."""
    if not isinstance(given, str | os.PathLike | None):
        raise InputError("filename must be a string, such as 'cup.png'.")
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if given is not None:
        name = os.fsdecode(given)
    elif isinstance(path, str | bytes | os.PathLike):
        name = os.path.basename(os.fsdecode(path))
    else:
        name = ""
    # Bytes of a name that are not UTF-8 arrive as surrogates, which JSON cannot carry.
    return re.sub(r"[\ud800-\udfff]", "_", name)


def _extension(name: str) -> str:
    return os.path.splitext(tidy(name).lower())[1]


def _content_type_of(name: str, given: str | None) -> str:
    """Return the given type, or guess it from the name. The first guess reads system files."""
    if not isinstance(given, str | None):
        raise InputError("content_type must be a string, such as 'image/png'.")
    if given and tidy(given):
        return tidy(given).lower()
    if _extension(name) == ".webp":  # Python knows WebP only from 3.13
        return "image/webp"
    # mimetypes would read a name such as data:1.png as a URL.
    found, _ = mimetypes.guess_type(re.sub(r"[^\w.]", "_", tidy(name).lower()))
    if not found:
        raise InputError("The file's type is not known. Pass content_type=, such as 'image/png'.")
    return found.lower()
