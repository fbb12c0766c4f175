"""Reads a job or a run from raw JSON. A run's shape is not known, so several are accepted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..money import MICROS
from ..runtime.call import dig
from ..transport.settings import as_text
from .result import Artifact

ENDINGS = ("completed", "failed", "canceled")
_STATUSES = {
    **dict.fromkeys(["complete", "done", "finished", "success", "succeeded"], "completed"),
    **dict.fromkeys(["error", "errored", "expired", "failure", "timed_out"], "failed"),
    **dict.fromkeys(["aborted", "cancelled"], "canceled"),
    "in_queue": "queued",
    "in_progress": "processing",
}
_OUTPUTS = ("artifacts", "outputs", "output", "assets", "files")
#: These fields repeat the request, so files in them are inputs.
_REQUEST_FIELDS = ("input", "request", "metadata")


def find(reply: Any, *names: str) -> Any:
    """Return the first of `names` that has a value, in any place where a reply may keep it."""
    data = dig(reply, "data")
    places = [data, dig(data, "job"), dig(data, "run"), dig(reply, "run"), reply]
    values = (dig(place, name) for place in places for name in names)
    return next((value for value in values if value is not None), None)


def read_status(reply: Any) -> str:
    status = (as_text(find(reply, "sume_status", "status", "state")) or "unknown").lower()
    return _STATUSES.get(status, status)


def read_cost(reply: Any) -> int | None:
    """Return what Sume charged, in micros, once that is final."""
    usage = find(reply, "usage_summary")
    cents = dig(usage, "captured_usd_cents")
    if dig(usage, "final") is not True or type(cents) is not int or cents < 0:
        return None
    return cents * MICROS // 100


def read_artifacts(reply: Any, *, is_job: bool) -> list[Artifact]:
    found = [to_artifact(item) for item in {item["url"]: item for item in _files(reply)}.values()]
    poster_url = dig(find(reply, "result"), "poster_url")
    has_video = any(artifact.type == "video" for artifact in found)

    def is_poster(artifact: Artifact) -> bool:
        if artifact.is_poster or artifact.url == poster_url:
            return True
        # A job makes one kind of output. A run may make a video and images of its own.
        has_poster_name = artifact.url.rpartition("/")[2].startswith("poster")
        return has_video and artifact.type == "image" and (is_job or has_poster_name)

    marked = [replace(artifact, is_poster=is_poster(artifact)) for artifact in found]
    return sorted(marked, key=lambda artifact: artifact.is_poster)


def to_artifact(item: dict[str, Any]) -> Artifact:
    content_type, size = as_text(item.get("content_type")), item.get("size_bytes")
    return Artifact(
        url=item["url"],
        id=as_text(item.get("id")),
        type=as_text(item.get("type")) or (content_type and content_type.partition("/")[0]),
        content_type=content_type,
        size_bytes=size if type(size) is int else None,
        checksum_sha256=as_text(item.get("checksum_sha256")),
        is_poster=item.get("stage") == "poster",
        raw=item,
    )


def _files(value: Any, *, is_output: bool = False, depth: int = 0) -> Iterator[dict[str, Any]]:
    if depth > 12:
        return
    if isinstance(value, list):
        for item in value:
            yield from _files(item, is_output=is_output, depth=depth + 1)
    elif is_output and as_text(dig(value, "url")):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in _REQUEST_FIELDS:
                yield from _files(item, is_output=is_output or name in _OUTPUTS, depth=depth + 1)
