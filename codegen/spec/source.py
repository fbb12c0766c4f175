"""Gets a document's bytes, from a URL or a file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from codegen.errors import CodegenError, Unreachable

MAX_BYTES = 64 * 2**20


class Source(NamedTuple):
    content: bytes
    #: Where it came from, with no credentials and no local path, because this is committed.
    origin: str


def live_url() -> str:
    return os.environ.get("SUME_OPENAPI_URL", "").strip() or "https://api.sume.com/reference/json"


def read(location: str) -> Source:
    location = location.strip()
    if location.lower().startswith(("http://", "https://")):
        return _fetch(location)
    try:
        with Path(location).expanduser().open("rb") as file:
            return Source(_collect(iter(partial(file.read, 2**20), b"")), "a local file")
    except OSError as error:
        raise CodegenError(f"Cannot read {location}: {error.strerror}.") from None


def _fetch(location: str) -> Source:
    try:
        url = httpx.URL(location)
    except httpx.InvalidURL as error:
        raise CodegenError(f"The document's URL is not valid: {error}.") from None
    origin = str(url.copy_with(userinfo=b"", query=None, fragment=None))
    timeout = httpx.Timeout(60, connect=10)
    try:
        with httpx.stream("GET", url, timeout=timeout, follow_redirects=True) as response:
            if not response.is_success:
                raise CodegenError(
                    f"{origin} answered {response.status_code}, not with a document."
                )
            return Source(_collect(response.iter_bytes()), origin)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise Unreachable(f"Cannot reach {origin}: {error}.") from None
    except httpx.HTTPError as error:
        raise CodegenError(f"The download from {origin} failed: {error}.") from None


def _collect(chunks: Iterable[bytes]) -> bytes:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > MAX_BYTES:
            raise CodegenError(f"The document is larger than the limit of {MAX_BYTES >> 20} MB.")
    return bytes(content)
