"""Downloads, checked against the artifact's size and checksum."""

from __future__ import annotations

import hashlib
import inspect
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, TypeAlias

import httpx

from ..errors import InputError, SumeError, TransferError, shown
from ..runtime.call import dig
from ..runtime.public import public
from ..session import Session
from ..transport.api import USER_AGENT, Api
from ..transport.exchange import Body, send
from ..transport.failures import failed_transfer, transferring
from ..transport.flow import Await, Block, Close, Flow, block, closing, queue
from ..transport.settings import as_text, secure_url, tidy
from .result import Artifact, to_artifact

CHUNK = 2**20
MAX_REDIRECTS = 5
_STREAM_ADVICE = (
    "Check that the stream is open for binary writing, and that it and the temporary folder have "
    "room. The stream may hold a part of the file."
)


@public()
class Writable(Protocol):
    """A binary file, or any other object with `write()`."""

    def write(self, content: bytes, /) -> object: ...


@public()
class SupportsToDict(Protocol):
    """A generated model, or any other object with `to_dict()`."""

    def to_dict(self) -> dict[str, Any]: ...


#: An artifact in any of its forms, or its URL. `None` is allowed by the type, and refused at run
#: time, because `result.output` is `None` if a job made no file.
Downloadable: TypeAlias = Artifact | str | dict[str, Any] | SupportsToDict | None


def download(
    session: Session,
    source: Downloadable,
    destination: str | os.PathLike[str] | Writable,
    name: str | None,
) -> Flow[Path | None]:
    """Save an artifact. The result is its `Path` for a folder, and `None` for a stream."""
    artifact, files = _artifact(source), ExitStack()
    url = _secure(tidy(artifact.url))

    def fetch(file: IO[bytes], what: str) -> Flow[None]:
        return session.api.transfer(lambda: _fetch(session.api, url, artifact, file, what))

    def to_folder(folder: str | os.PathLike[str]) -> Flow[Path]:
        """A hidden file is written first, and then renamed."""
        path = yield from block(lambda: _choose_path(artifact, url, folder, name))
        if not (yield from block(lambda: _is_saved(path, artifact))):
            with _writing(path, "Check the path, its permissions and the free disk space."):
                part = yield from block(lambda: _open_part(path, files))
                yield from fetch(part, f"The download of {path.name}")
                yield from block(lambda: _rename(part, path))
        return path

    def to_stream(stream: Writable) -> Flow[None]:
        """A write cannot be undone, so the file is stored and checked first."""
        _check_stream(stream, name)
        spool = tempfile.SpooledTemporaryFile(max_size=8 * CHUNK)  # noqa: SIM115
        files.callback(_quietly, spool.close)
        with _writing("The download", _STREAM_ADVICE):
            yield from fetch(spool, "The download")
            yield from _deliver(spool, stream)

    flow: Flow[Path | None]
    if isinstance(destination, str | os.PathLike):
        flow = to_folder(destination)
    else:
        flow = to_stream(destination)
    return queue(closing(flow, Block(files.close)), "files")


def _artifact(source: Downloadable) -> Artifact:
    if isinstance(source, Artifact):
        return source
    fields: Any = source.to_dict() if source and hasattr(source, "to_dict") else source
    if isinstance(source, str):
        fields = {"url": source}
    if not as_text(dig(fields, "url")):
        raise InputError("download takes an artifact, such as result.output, or its URL.")
    return to_artifact(fields)


def _secure(link: object) -> httpx.URL:
    url = secure_url(link)
    if url is None:
        raise TransferError("The artifact's URL is not https, so it is not fetched. Check the URL.")
    return url


def _fetch(api: Api, url: httpx.URL, artifact: Artifact, file: IO[bytes], what: str) -> Flow[None]:
    """Make one attempt. It replaces whatever an earlier one left in `file`."""
    yield from block(lambda: file.truncate(file.seek(0)))
    with transferring(what):
        body = yield from _request(api, url, what)
    yield from closing(_copy(body, file, artifact.size_bytes, what), Close(body))
    if problem := (yield from block(lambda: _problem(file, artifact))):
        raise failed_transfer(what, problem)


def _request(api: Api, url: httpx.URL, what: str) -> Flow[Body]:
    # `Api.request` is not used, so that no host gets the API key or the default headers.
    headers = {"User-Agent": USER_AGENT}
    for _ in range(MAX_REDIRECTS + 1):
        request = httpx.Request("GET", url, headers=headers, extensions=api.timeout_extensions())
        response = yield from send(request, stream=True)
        status = response.status_code
        if response.is_success:
            return Body(response)
        if status in (408, 429) or status >= 500:
            raise failed_transfer(what, f"status {status}")
        if not response.has_redirect_location:
            raise TransferError(
                f"{url.host} answered {status}. The URL may have expired: wait on the job again "
                "for its current artifacts."
            )
        try:
            url = _secure(url.join(response.headers["Location"]))
        except (httpx.InvalidURL, ValueError):
            raise TransferError(
                f"{url.host} redirected to an invalid URL. Check the URL."
            ) from None
    raise TransferError(f"{url.host} redirected more than {MAX_REDIRECTS} times. Check the URL.")


def _copy(body: Body, file: IO[bytes], limit: int | None, what: str) -> Flow[None]:
    size, pending = 0, bytearray()
    while True:
        with transferring(what):  # not around a write, whose failure must not be retried
            chunk = yield from body.read()
        if chunk is None:
            break
        size += len(chunk)
        if limit is not None and size > limit:
            raise failed_transfer(what, f"its size is over {limit} bytes")
        pending += chunk
        if len(pending) >= CHUNK:
            yield Block(partial(file.write, pending))
            pending.clear()
    yield Block(partial(file.write, pending))


def _problem(file: IO[bytes], artifact: Artifact) -> str | None:
    """Say how `file` differs from the artifact, if it does."""
    size, checksum = file.seek(0, os.SEEK_END), artifact.checksum_sha256
    if artifact.size_bytes not in (None, size):
        return f"its size is {size} bytes, not {artifact.size_bytes}"
    file.seek(0)
    if checksum and checksum.lower() != hashlib.file_digest(file, "sha256").hexdigest():  # type: ignore[call-overload]
        return "its checksum is wrong"
    return None


@contextmanager
def _writing(target: object, advice: str) -> Iterator[None]:
    try:
        yield
    except SumeError:
        raise
    except Exception as error:
        raise TransferError(
            f"{target} cannot be written ({type(error).__name__}: {error}). {advice}"
        ) from error


def _choose_path(
    artifact: Artifact, url: httpx.URL, folder: str | os.PathLike[str], name: str | None
) -> Path:
    path, remote = Path(os.path.expanduser(folder)), PurePosixPath(url.path)
    is_folder = os.fspath(folder).endswith(("/", os.sep)) or os.path.isdir(path)
    if remote.suffix and path.suffix.lower() == remote.suffix.lower() and not is_folder:
        raise InputError(f"{path} looks like a file. Pass its folder, and name={path.name!r}.")
    if name is None:
        # Different jobs give their files the same name, such as video.mp4.
        prefix = artifact.id or hashlib.sha256(url.raw_path).hexdigest()[:16]
        name = f"{prefix[:100]}-{remote.name[-100:]}"
        name = re.sub(r"[^\w.-]|^[.-]", "_", name, flags=re.ASCII)
    elif not isinstance(name, str) or Path(name).name != name or name in ("", ".."):
        raise InputError(f"name must be a file name with no folder, not {shown(name)}.")
    return path / name


def _is_saved(path: Path, artifact: Artifact) -> bool:
    """Whether the file is there with the right checksum. The size alone proves nothing."""
    with suppress(OSError, ValueError):
        if artifact.checksum_sha256 and path.is_file():
            with path.open("rb") as file:
                return _problem(file, artifact) is None
    return False


def _open_part(path: Path, files: ExitStack) -> IO[bytes]:
    part = path.with_name(f".{os.urandom(8).hex()}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    file = part.open("x+b")
    files.callback(_quietly, part.unlink)
    files.callback(_quietly, file.close)
    return file


def _rename(part: IO[bytes], path: Path) -> None:
    part.flush()
    os.fsync(part.fileno())
    part.close()
    os.replace(part.name, path)


def _check_stream(stream: object, name: str | None) -> None:
    if not hasattr(stream, "write") or isinstance(stream, io.TextIOBase):
        raise InputError("download needs a folder, or a binary file such as open(path, 'wb').")
    if isinstance(stream, io.IOBase) and stream.closed:
        raise InputError("The file to download to is closed. Pass one that is open with 'wb'.")
    if name is not None:
        raise InputError("name= is only for a download to a folder. Leave it out.")


def _deliver(spool: IO[bytes], stream: Writable) -> Flow[None]:
    yield from block(lambda: spool.seek(0))
    while chunk := (yield from block(lambda: spool.read(CHUNK))):
        while chunk:
            written = yield from _call(partial(stream.write, chunk))
            if not isinstance(stream, io.RawIOBase):
                break
            if not written:  # an unbuffered file may accept only a part, or nothing
                raise BlockingIOError("it accepted no bytes")
            chunk = chunk[written:]
    if hasattr(stream, "flush"):
        yield from _call(stream.flush)


def _call(method: Callable[[], Any]) -> Flow[Any]:
    """Call a method of the user's stream, which may block or be async."""
    result = yield from block(method)
    return (yield Await(result)) if inspect.isawaitable(result) else result


def _quietly(clean_up: Callable[[], object]) -> None:
    """An error here must not hide the download's result."""
    with suppress(OSError):
        clean_up()
