"""Downloads, checked against the artifact's size and checksum."""

from __future__ import annotations

import hashlib
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

import httpx

from ..errors import InputError, SumeError, TransferError
from ..public import public
from ..runtime.call import dig
from ..session import Session
from ..transport.api import USER_AGENT, Api
from ..transport.exchange import open_body, send
from ..transport.failures import as_text, describe_transfer_error
from ..transport.flow import Body, Close, Flow, Read, Sleep, block, closing, queue
from ..transport.retries import Retries
from ..transport.settings import secure_url, tidy
from .download_target import CHUNK, FileTarget, StreamTarget
from .download_target import Writable as Writable
from .reading import to_artifact
from .result import Artifact

MAX_REDIRECTS = 5


@public()
class SupportsToDict(Protocol):
    """A generated model, or any other object with `to_dict()`."""

    def to_dict(self) -> dict[str, Any]: ...


#: An artifact in any of its forms, or its URL. `None` is allowed by the type, and refused at run
#: time, because `result.output` is `None` if a job made no file.
Downloadable: TypeAlias = Artifact | str | dict[str, Any] | SupportsToDict | None
_Target: TypeAlias = FileTarget | StreamTarget


class _TransientError(Exception):
    """A download error that can be retried."""


def download(
    session: Session,
    source: Downloadable,
    destination: str | os.PathLike[str] | Writable,
    name: str | None,
) -> Flow[Path | None]:
    """Save an artifact. The result is its `Path` for a folder, and `None` for a stream."""
    artifact = _artifact(source)
    url = _secure(tidy(artifact.url))
    target: _Target
    if isinstance(destination, str | os.PathLike):
        target = yield from block(partial(FileTarget, artifact, url, destination, name))
    else:
        target = StreamTarget(destination, name)
    if (yield from queue(block(lambda: target.already_has(artifact)), "files")):
        return target.path
    return (yield from _save_with_retries(session.api, artifact, url, target))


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


def _save_with_retries(
    api: Api, artifact: Artifact, url: httpx.URL, target: _Target
) -> Flow[Path | None]:
    retries = Retries(api.max_retries)
    while True:
        files = ExitStack()
        try:
            yield from queue(closing(files, _save(api, artifact, url, target, files)), "files")
            return target.path
        except SumeError:
            raise
        except _TransientError as error:
            problem, advice = str(error), "Try again later."
        except Exception as error:
            problem, advice = describe_transfer_error(error, "download")
        if (pause := retries.pause()) is None:
            raise TransferError(
                f"The download of {target.name} failed ({problem}). Downloads are free. {advice}"
            )
        yield Sleep(pause)


def _save(
    api: Api, artifact: Artifact, url: httpx.URL, target: _Target, files: ExitStack
) -> Flow[None]:
    with target.reporting_errors():
        temporary = yield from block(lambda: target.open_temporary(files))
    body = yield from _request(api, url)
    try:
        yield from _copy(body, temporary, artifact, target)
    except GeneratorExit:
        raise
    except BaseException:
        yield Close(body)
        raise
    yield from target.deliver(temporary)


def _request(api: Api, url: httpx.URL) -> Flow[Body]:
    # `Api.request` is not used, so that no host gets the API key or the default headers.
    headers = {"User-Agent": USER_AGENT}
    for _ in range(MAX_REDIRECTS + 1):
        request = httpx.Request("GET", url, headers=headers, extensions=api.timeout_extensions())
        response = yield from send(request, stream=True)
        status = response.status_code
        if response.is_success:
            return open_body(response)
        if status in (408, 429) or status >= 500:
            raise _TransientError(f"status {status}")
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


def _copy(body: Body, file: IO[bytes], artifact: Artifact, target: _Target) -> Flow[None]:
    digest, size, pending = hashlib.sha256(), 0, bytearray()

    def write(content: bytearray) -> None:
        digest.update(content)
        with target.reporting_errors():
            file.write(content)

    while (chunk := (yield Read(body))) is not None:
        size += len(chunk)
        if artifact.size_bytes is not None and size > artifact.size_bytes:
            raise _TransientError(f"its size is over {artifact.size_bytes} bytes")
        pending += chunk
        if len(pending) >= CHUNK:
            yield from block(partial(write, pending))
            pending = bytearray()
    yield from block(partial(write, pending))
    if artifact.size_bytes not in (None, size):
        raise _TransientError(f"its size is {size} bytes, not {artifact.size_bytes}")
    if artifact.checksum_sha256 and artifact.checksum_sha256.lower() != digest.hexdigest():
        raise _TransientError("its checksum is wrong")
