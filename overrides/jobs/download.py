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
from ..transport.failures import failed_transfer
from ..transport.flow import Await, Close, Flow, block, closing, queue
from ..transport.settings import as_text, secure_url, tidy
from .result import Artifact, to_artifact

CHUNK = 2**20
MAX_REDIRECTS = 5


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
    artifact = _artifact(source)
    url = _secure(tidy(artifact.url))
    target: FileTarget | StreamTarget
    if isinstance(destination, str | os.PathLike):
        target = file = yield from block(partial(FileTarget, artifact, url, destination, name))
        if (yield from queue(block(lambda: file.already_has(artifact)), "files")):
            return file.path
    else:
        target = StreamTarget(destination, name)
    what, files = f"The download of {target.name}", ExitStack()

    def save() -> Flow[None]:
        with _reporting_errors(target):
            temporary = yield from block(lambda: target.open_temporary(files))
        body = yield from _request(session.api, url, what)
        if problem := (yield from _copy(body, temporary, artifact, target)):
            raise failed_transfer(what, problem)
        with _reporting_errors(target):
            yield from target.deliver(temporary)

    yield from session.api.transfer(what, lambda: closing(files, save()))
    return target.path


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


def _copy(
    body: Body, file: IO[bytes], artifact: Artifact, target: FileTarget | StreamTarget
) -> Flow[str | None]:
    """Write the body to `file`. Gives what is wrong with it, if anything."""
    digest, size, pending = hashlib.sha256(), 0, bytearray()

    def write() -> None:
        digest.update(pending)
        with _reporting_errors(target):
            file.write(pending)
        pending.clear()

    try:
        while (chunk := (yield from body.read())) is not None:
            size += len(chunk)
            if artifact.size_bytes is not None and size > artifact.size_bytes:
                yield Close(body)
                return f"its size is over {artifact.size_bytes} bytes"
            pending += chunk
            if len(pending) >= CHUNK:
                yield from block(write)
    except GeneratorExit:  # the runner is gone, so nothing can be yielded
        raise
    except BaseException:
        yield Close(body)
        raise
    yield from block(write)
    if artifact.size_bytes not in (None, size):
        return f"its size is {size} bytes, not {artifact.size_bytes}"
    if artifact.checksum_sha256 and artifact.checksum_sha256.lower() != digest.hexdigest():
        return "its checksum is wrong"
    return None


@contextmanager
def _reporting_errors(target: FileTarget | StreamTarget) -> Iterator[None]:
    """A write that fails must not look like a network error, which would be retried."""
    try:
        yield
    except SumeError:
        raise
    except Exception as error:
        raise TransferError(
            f"{target.path or 'The download'} cannot be written ({type(error).__name__}: {error}). "
            f"{target.advice}"
        ) from error


class FileTarget:
    """A file in a folder. A hidden file beside it is written first, and then renamed."""

    advice = "Check the path, its permissions and the free disk space."

    def __init__(
        self, artifact: Artifact, url: httpx.URL, folder: str | os.PathLike[str], name: str | None
    ) -> None:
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
        self.path = path / name
        self.name = name

    def already_has(self, artifact: Artifact) -> bool:
        """Whether the file is there with the right checksum. The size alone proves nothing."""
        if not artifact.checksum_sha256:
            return False
        with suppress(OSError, ValueError):
            if self.path.is_file() and artifact.size_bytes in (None, self.path.stat().st_size):
                with self.path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                return digest == artifact.checksum_sha256.lower()
        return False

    def open_temporary(self, files: ExitStack) -> IO[bytes]:
        part = self.path.with_name(f".{os.urandom(8).hex()}.part")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        file = part.open("xb")
        files.callback(_discard, file, part)
        return file

    def deliver(self, temporary: IO[bytes]) -> Flow[None]:
        def rename() -> None:
            temporary.flush()
            os.fsync(temporary.fileno())
            temporary.close()
            os.replace(temporary.name, self.path)

        return block(rename)


class StreamTarget:
    """An object with `write`. A write cannot be undone, so the file is stored and checked first."""

    path = None
    name = "the artifact"
    advice = (
        "Check that the stream is open for binary writing, and that it and the temporary folder "
        "have room. The stream may hold a part of the file."
    )

    def __init__(self, stream: Any, name: str | None) -> None:
        if not hasattr(stream, "write") or isinstance(stream, io.TextIOBase):
            raise InputError("download needs a folder, or a binary file such as open(path, 'wb').")
        if isinstance(stream, io.IOBase) and stream.closed:
            raise InputError("The file to download to is closed. Pass one that is open with 'wb'.")
        if name is not None:
            raise InputError("name= is only for a download to a folder. Leave it out.")
        self._stream = stream

    def open_temporary(self, files: ExitStack) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(max_size=8 * CHUNK)  # noqa: SIM115
        files.callback(_discard, file)
        return file

    def deliver(self, temporary: IO[bytes]) -> Flow[None]:
        yield from block(lambda: temporary.seek(0))
        while chunk := (yield from block(lambda: temporary.read(CHUNK))):
            while chunk:
                written = yield from _call(partial(self._stream.write, chunk))
                if not isinstance(self._stream, io.RawIOBase):
                    break
                if not written:  # an unbuffered file may accept only a part, or nothing
                    raise BlockingIOError("it accepted no bytes")
                chunk = chunk[written:]
        if hasattr(self._stream, "flush"):
            yield from _call(self._stream.flush)


def _call(method: Callable[[], Any]) -> Flow[Any]:
    """Call a method of the user's stream, which may block or be async."""
    result = yield from block(method)
    return (yield Await(result)) if inspect.isawaitable(result) else result


def _discard(file: IO[bytes], path: Path | None = None) -> None:
    """Close and delete a temporary file. An error here must not hide the download's result."""
    with suppress(OSError):
        file.close()
    if path:
        with suppress(OSError):
            path.unlink()
