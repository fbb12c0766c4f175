"""The record of what was bought."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ..public import public


@public("sume_client.testing")
@dataclass(slots=True, kw_only=True)
class Charge:
    """One purchase. A job that later fails keeps its entry; a refused submit has none."""

    id: str
    """The job's or the run's id."""
    path: str
    idempotency_key: str | None
    body: dict[str, Any]
    usd: Decimal
    """The hold, until the job's cost is captured; then the cost."""
    workspace: str
    refunded: bool = False
