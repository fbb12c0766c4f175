"""Where a download goes. A target receives nothing until the whole file has passed its checks."""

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
from typing import IO, Any, Protocol

import httpx

from ..errors import InputError, SumeError, TransferError
from ..public import public
from ..transport.flow import Await, Flow, block
from .result import Artifact

CHUNK = 2**20


@public()
class Writable(Protocol):
    """A binary file, or any other object with `write()`."""

    def write(self, content: bytes, /) -> object: ...


class FileTarget:
    """A file in a folder. A hidden file beside it is written first, and then renamed."""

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
            raise InputError(f"name must be a file name with no folder, not {name!r}.")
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

        with self.reporting_errors():
            yield from block(rename)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise TransferError(
                f"{self.path} cannot be written ({error}). Check the path, its permissions and "
                "the free disk space."
            ) from error


class StreamTarget:
    """An object with `write`. A write cannot be undone, so the file is stored and checked first."""

    path = None
    name = "the artifact"

    def __init__(self, stream: Any, name: str | None) -> None:
        if not hasattr(stream, "write") or isinstance(stream, io.TextIOBase):
            raise InputError("download needs a folder, or a binary file such as open(path, 'wb').")
        if isinstance(stream, io.IOBase) and stream.closed:
            raise InputError("The file to download to is closed. Pass one that is open with 'wb'.")
        if name is not None:
            raise InputError("name= is only for a download to a folder. Leave it out.")
        self._stream = stream

    def already_has(self, artifact: Artifact) -> bool:
        return False

    def open_temporary(self, files: ExitStack) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(max_size=8 * CHUNK)  # noqa: SIM115
        files.callback(_discard, file)
        return file

    def deliver(self, temporary: IO[bytes]) -> Flow[None]:
        with self.reporting_errors():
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

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except SumeError:
            raise
        except Exception as error:
            raise TransferError(
                f"The download cannot be written ({type(error).__name__}: {error}). Check that "
                "the stream is open for binary writing, and that it and the temporary folder have "
                "room. The stream may hold a part of the file."
            ) from error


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
