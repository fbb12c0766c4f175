"""What a wait reports, and what it ends with."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ..public import public


@public()
@dataclass(frozen=True, kw_only=True)
class Artifact:
    """A file that a job made."""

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

    id: str
    status: str
    #: Outputs first, then posters.
    artifacts: list[Artifact]
    #: What Sume captured, or `None` until it has settled. Never the hold.
    cost_usd: Decimal | None
    idempotency_key: str | None
    status_url: str | None
    #: The job, or the last reply of a run's `status_url`.
    raw: dict[str, Any] = field(repr=False, compare=False)

    @property
    def output(self) -> Artifact | None:
        """The main output."""
        return next((artifact for artifact in self.artifacts if not artifact.is_poster), None)

    @property
    def poster(self) -> Artifact | None:
        return next((artifact for artifact in self.artifacts if artifact.is_poster), None)
