"""The record of what was bought."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ..runtime.public import public


@public("sume_client.testing")
@dataclass(slots=True, kw_only=True)
class Charge:
    """One purchase. A job that fails later still has a charge. A refused submit has none."""

    id: str
    """The job's or the run's id."""
    path: str
    idempotency_key: str | None
    body: dict[str, Any]
    usd: Decimal
    """The amount reserved at first, and the real cost once that is final."""
    workspace: str
    refunded: bool = False
