"""The progress and the result of a job."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ..runtime.public import public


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
