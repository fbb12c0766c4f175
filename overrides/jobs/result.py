"""
The progress and the result of a job, and how they are read from raw JSON.

A run's shape is not known, so several are accepted.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from typing import Any, Self

from ..errors import InputError, shown
from ..money import MICROS
from ..runtime.call import dig
from ..runtime.public import public
from ..transport.settings import as_text, read_json, tidy
from .handle import VERSION, JobHandle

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


def _check_version(saved: Mapping[str, Any], what: str) -> None:
    if saved.get("version", VERSION) not in range(1, VERSION + 1):
        raise InputError(
            f"The {what} has format {shown(saved['version'])}, and this release reads up to "
            f"{VERSION}. Upgrade sume-typed-client."
        )


@public()
@dataclass(frozen=True, kw_only=True)
class Artifact:
    """A file that a job made."""

    #: A public URL. Pass the artifact to `download` to save it.
    url: str
    id: str | None = None
    #: `image`, `video`, `audio`, `model` or `file`.
    type: str | None = None
    content_type: str | None = None
    size_bytes: int | None = None
    checksum_sha256: str | None = None
    #: It is a video's preview image, and not an output.
    is_poster: bool = False
    raw: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@public()
@dataclass(frozen=True, kw_only=True)
class Progress:
    """What one poll saw."""

    id: str
    status: str
    elapsed_seconds: float
    queue_position: int | None = None


@public()
@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished job or run."""

    #: The id of the job or run.
    id: str
    #: How it ended, which is normally `completed`.
    status: str
    #: Outputs first, then posters.
    artifacts: list[Artifact]
    #: What Sume really charged, or `None` until that is final. It is never the estimate.
    cost_usd: Decimal | None
    #: The key that bought it, if that is known.
    idempotency_key: str | None
    #: Where Sume reports its status.
    status_url: str | None
    #: The job, or the last reply of a run's `status_url`.
    raw: dict[str, Any] = field(repr=False, compare=False)

    @property
    def output(self) -> Artifact | None:
        """The main output."""
        return next((artifact for artifact in self.artifacts if not artifact.is_poster), None)

    @property
    def poster(self) -> Artifact | None:
        """A video's preview image."""
        return next((artifact for artifact in self.artifacts if artifact.is_poster), None)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON, which `from_dict` and `resume` take in any process."""
        cost = None if self.cost_usd is None else str(self.cost_usd)
        return {"version": VERSION, **asdict(self), "cost_usd": cost}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read what `to_dict` returned."""
        if isinstance(saved, Mapping):
            _check_version(saved, "result")
        try:
            return cls(
                id=saved["id"],
                status=saved["status"],
                artifacts=[Artifact(**artifact) for artifact in saved["artifacts"]],
                cost_usd=None if saved["cost_usd"] is None else Decimal(str(saved["cost_usd"])),
                idempotency_key=saved["idempotency_key"],
                status_url=saved["status_url"],
                raw=saved["raw"],
            )
        except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise InputError(
                "Result.from_dict takes the dict that result.to_dict() returned. For a receipt's "
                "dict, use sume.resume()."
            ) from error


def from_saved(saved: str | Mapping[str, Any] | JobHandle | Result) -> JobHandle:
    """
    Read a job's id, a receipt, a result, what `to_dict` returned, or a dict with a run's `run_id`
    and `status_url` (the state of the recipe in Sume's LangGraph post). JSON text works too.
    """
    if isinstance(saved, JobHandle | Result):
        saved = vars(saved)
    if isinstance(saved, str):
        given = tidy(saved)
        saved = read_json(given) if given.startswith("{") else {"id": given}
    if isinstance(saved, Mapping) and all(as_text(saved.get(n)) for n in ("run_id", "status_url")):
        saved = {"id": tidy(saved["run_id"]), "status_url": tidy(saved["status_url"])}
    if not isinstance(saved, Mapping) or not as_text(saved.get("id")):
        raise InputError(
            "resume takes a job's id, what receipt.to_dict() returned, or a dict with a run's "
            "run_id and status_url."
        )
    _check_version(saved, "receipt")
    return JobHandle(
        id=saved["id"],
        status_url=as_text(saved.get("status_url")),
        idempotency_key=as_text(saved.get("idempotency_key")),
        idempotency_hit=saved.get("idempotency_hit") is True,
        raw=saved["raw"] if isinstance(saved.get("raw"), dict) else {},
    )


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
