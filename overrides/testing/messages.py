"""The request and reply types that the in-process transport and the server share."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl

from ..runtime.public import public

JSON = dict[str, Any]
Kind = Literal["submit", "poll", "upload", "download", "other"]

# No reply at all: the connection is refused, closed, or left silent.
NoReply = Literal["unreachable", "dropped", "timeout"]


@public("sume_client.testing")
@dataclass(slots=True, kw_only=True, eq=False)
class Request:
    """One request that reached the fake. Header names are in lower case."""

    method: str
    origin: str
    path: str
    query_string: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    media_origin: str = field(repr=False)
    """The address of the media host for this caller."""
    body: bytes = field(default=b"", repr=False)
    """Empty for an upload. Only its `size_bytes` and `sha256` are kept."""
    size_bytes: int = field(default=0, repr=False)
    sha256: str | None = field(default=None, repr=False)
    kind: Kind = "other"
    status: int | None = None
    """The status of the reply, if one was sent."""

    @property
    def url(self) -> str:
        return self.origin + self.path + (f"?{self.query_string}" if self.query_string else "")

    @property
    def host(self) -> str:
        """The host, with its port if the URL has one."""
        return self.origin.partition("://")[2]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.query_string, keep_blank_values=True))

    @property
    def json(self) -> Any:
        return json.loads(self.body) if self.body else None

    @property
    def idempotency_key(self) -> str | None:
        return self.headers.get("idempotency-key")

    @property
    def api_key(self) -> str | None:
        """The key in either of the two headers that can carry one."""
        authorization = self.headers.get("authorization")
        if authorization is None:
            return self.headers.get("x-api-key")
        return authorization.rpartition(" ")[2]

    @property
    def is_for_media_host(self) -> bool:
        return self.origin == self.media_origin


class BodyCollector:
    """Reads a request's body in chunks, so that a whole upload is never in memory."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._digest = hashlib.sha256() if request.is_for_media_host else None
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes) -> None:
        self._request.size_bytes += len(chunk)
        if self._digest is None:
            self._chunks.append(chunk)
        else:
            self._digest.update(chunk)

    def finish(self) -> Request:
        self._request.body = b"".join(self._chunks)
        if self._digest is not None:
            self._request.sha256 = self._digest.hexdigest()
        return self._request


@dataclass(slots=True)
class Reply:
    status: int
    headers: dict[str, str]
    chunks: Iterable[bytes]
    length: int
    cut_short: bool = False
    """Whether `chunks` is shorter than `length`, and the connection closes after it."""


def bytes_reply(status: int, content: bytes, content_type: str) -> Reply:
    return Reply(status, {"content-type": content_type}, [content], len(content))


def json_reply(status: int, document: object) -> Reply:
    content = json.dumps(document, separators=(",", ":")).encode()
    return bytes_reply(status, content, "application/json; charset=utf-8")


def data_reply(data: JSON, status: int = 200) -> Reply:
    return json_reply(status, {"data": data})


def redirect_reply(status: int, location: str) -> Reply:
    return Reply(status, {"location": location}, [], 0)
