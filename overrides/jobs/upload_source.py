"""Turns what a user passes to `upload` into a request body, a file name and a content type."""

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
from ..public import public
from ..transport.settings import tidy

MAX_BYTES = 2 * 2**30
_CHUNK = 2**20


@public()
class Readable(Protocol):
    """A binary file, or any other object with `read()`."""

    def read(self, size: int, /) -> bytes: ...


Uploadable: TypeAlias = "str | os.PathLike[str] | bytes | Readable"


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


def open_content(source: Uploadable, files: ExitStack) -> Content:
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


def file_name(source: Uploadable, given: str | None) -> str:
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


def extension(name: str) -> str:
    return os.path.splitext(tidy(name).lower())[1]


def content_type_of(name: str, given: str | None) -> str:
    """Return the given type, or guess it from the name. The first guess reads system files."""
    if not isinstance(given, str | None):
        raise InputError("content_type must be a string, such as 'image/png'.")
    if given and tidy(given):
        return tidy(given).lower()
    if extension(name) == ".webp":  # Python knows WebP only from 3.13
        return "image/webp"
    # mimetypes would read a name such as data:1.png as a URL.
    found, _ = mimetypes.guess_type(re.sub(r"[^\w.]", "_", tidy(name).lower()))
    if not found:
        raise InputError("The file's type is not known. Pass content_type=, such as 'image/png'.")
    return found.lower()
