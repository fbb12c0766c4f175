"""Small JSON documents that other features keep in the ledger."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .records import Claim
from .store import Document


@dataclass
class DocumentUpdate:
    """What a change sees and what it writes. Writing `None` deletes a document."""

    now: float
    found: dict[str, Document]
    claims: Callable[[Iterable[str]], dict[str, Claim]]
    written: dict[str, Document | None] = field(default_factory=dict)
