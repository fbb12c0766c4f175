"""Downloads. A file appears under its name only once it is whole and checked."""

from __future__ import annotations

import hashlib
import os
import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, TypeAlias

import httpx

from ..errors import InputError, TransferError
from ..runtime.call import dig
from ..session import Session
from ..transport.api import USER_AGENT, Api
from ..transport.exchange import open_body, send
from ..transport.failures import as_text
from ..transport.flow import Body, Close, Flow, Read, Sleep, block, queue
from ..transport.retries import Retries
from ..transport.settings import secure_url
from .reading import to_artifact
from .result import Artifact

MAX_REDIRECTS = 5
_WRITE_SIZE = 2**20


class _Model(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


#: An artifact in any of its forms, or its URL. `None` is what a result without one has as `output`.
Downloadable: TypeAlias = Artifact | str | dict[str, Any] | _Model | None


class _Passing(Exception):
    """A fault that another attempt may not meet."""


def download(
    session: Session, source: Downloadable, folder: str | os.PathLike[str], name: str | None
) -> Flow[Path]:
    artifact = _artifact(source)
    url = _secure(artifact.url.strip())
    target = yield from block(lambda: _target(artifact, url, folder, name))
    retries = Retries(session.api.max_retries)
    while True:
        try:
            yield from queue(_save(session.api, artifact, url, target), "files")
            return target
        except OSError as error:
            raise TransferError(f"{target} cannot be written ({error}). Check the disk.") from error
        except (_Passing, httpx.RequestError) as error:
            fault = str(error) if isinstance(error, _Passing) else type(error).__name__
        if (pause := retries.pause()) is None:
            raise TransferError(
                f"The download of {target.name} failed ({fault}). Downloads are free; try again."
            )
        yield Sleep(pause)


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


def _target(
    artifact: Artifact, url: httpx.URL, folder: str | os.PathLike[str], name: str | None
) -> Path:
    path, remote = Path(folder).expanduser(), PurePosixPath(url.path)
    is_folder = os.fspath(folder).endswith(("/", os.sep)) or path.is_dir()
    if remote.suffix and path.suffix.lower() == remote.suffix.lower() and not is_folder:
        raise InputError(f"{path} looks like a file. Pass its folder, and name={path.name!r}.")
    if name is None:
        # Every job calls its file video.mp4 or the like, so the name alone would not do.
        owner = artifact.id or hashlib.sha256(url.raw_path).hexdigest()[:16]
        name = re.sub(r"[^\w.-]|^[.-]", "_", f"{owner[:100]}-{remote.name[-100:]}", flags=re.ASCII)
    elif Path(name).name != name or name in ("", ".."):
        raise InputError(f"name must be a file name with no folder, not {name!r}.")
    return path / name


def _save(api: Api, artifact: Artifact, url: httpx.URL, target: Path) -> Flow[None]:
    part = target.with_name(f".{os.urandom(8).hex()}.part")
    yield from block(lambda: target.parent.mkdir(parents=True, exist_ok=True))
    try:
        with (yield from block(lambda: part.open("xb"))) as file:
            body = yield from _open(api, url)
            try:
                yield from _copy(body, file, artifact)
            finally:
                yield Close(body)
            yield from block(lambda: os.fsync(file.fileno()))
        yield from block(lambda: part.replace(target))
    finally:
        part.unlink(missing_ok=True)


def _open(api: Api, url: httpx.URL) -> Flow[Body]:
    # Built here and not by `Api.request`, so that it has no key, whatever its host.
    headers = {"User-Agent": USER_AGENT}
    for _ in range(MAX_REDIRECTS + 1):
        request = httpx.Request("GET", url, headers=headers, extensions=api.limits())
        response = yield from send(request, stream=True)
        status = response.status_code
        if response.is_success:
            return open_body(response)
        if status in (408, 429) or status >= 500:
            raise _Passing(f"status {status}")
        if not response.has_redirect_location:
            raise TransferError(
                f"{url.host} answered {status}. The URL may have expired: wait on the job again "
                "for its current artifacts."
            )
        url = _secure(url.join(response.headers["Location"]))
    raise TransferError(f"{url.host} redirected more than {MAX_REDIRECTS} times. Check the URL.")


def _copy(body: Body, file: IO[bytes], artifact: Artifact) -> Flow[None]:
    digest, size, pending = hashlib.sha256(), 0, bytearray()

    def write(content: bytearray) -> None:
        digest.update(content)
        file.write(content)
        file.flush()

    while (chunk := (yield Read(body))) is not None:
        size += len(chunk)
        if artifact.size_bytes is not None and size > artifact.size_bytes:
            raise _Passing(f"its size is over {artifact.size_bytes} bytes")
        pending += chunk
        if len(pending) >= _WRITE_SIZE:
            yield from block(partial(write, pending))
            pending = bytearray()
    yield from block(partial(write, pending))
    if artifact.size_bytes not in (None, size):
        raise _Passing(f"its size is {size} bytes, not {artifact.size_bytes}")
    if artifact.checksum_sha256 and artifact.checksum_sha256.lower() != digest.hexdigest():
        raise _Passing("its checksum is wrong")
