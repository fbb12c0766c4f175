"""The progress and the result of a job."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import Any, Self

from ..errors import InputError, shown
from ..runtime.public import public

#: The format of `Receipt.to_dict()` and `Result.to_dict()`. `resume` reads both.
VERSION = 1


def check_version(saved: Mapping[str, Any], what: str) -> None:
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
            check_version(saved, "result")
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
