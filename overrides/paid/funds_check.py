"""
Sume can store a refusal under the idempotency key, and repeat it after a top-up. This module
remembers such refusals, and checks whether one for lack of money is still true.
"""

from __future__ import annotations

from datetime import UTC, datetime

from ..errors import APIConnectionError, APIError, BadRequestError, SpendLimitError
from ..ledger.documents import DocumentUpdate
from ..ledger.records import Claim
from ..ledger.store import Document
from ..money import read_micros
from ..runtime.call import Call, dig
from ..session import Session
from ..transport import routes
from ..transport.flow import Flow

#: The kind and format version of the ledger documents that record these refusals.
_KIND, _VERSION = "refusals", 1


def remember_refusal(session: Session, claim: Claim, refusal: APIError) -> Flow[None]:
    """
    Record that Sume refused this key. A later call can have the same key and a different body, such
    as another `webhook_url`. Sume answers it with a 409, and this record explains that 409.
    """
    document: Document = {"version": _VERSION}
    if isinstance(refusal, BadRequestError):  # Sume may not keep it, so it is pruned with its claim
        document["claim_keys"] = [claim.key]

    def change(update: DocumentUpdate) -> None:
        update.written[claim.sent_key] = document

    yield from session.try_record(
        lambda ledger: ledger.update_documents(_KIND, [claim.sent_key], change),
        f"that {claim.sent_key} was refused",
    )


def was_refused(session: Session, key: str) -> Flow[bool]:
    return bool((yield from session.use_ledger(lambda ledger: ledger.get_documents(_KIND, [key]))))


def is_out_of_date(session: Session, refusal: APIError) -> Flow[bool]:
    """
    Whether the limit has reset, or the balance now covers the call. If unsure, the answer is no,
    because changing a key that still works could buy the call twice.
    """
    if isinstance(refusal, SpendLimitError):
        try:
            return datetime.fromisoformat(refusal.details["resets_at"]) <= datetime.now(UTC)
        except (KeyError, TypeError, ValueError):
            return False
    required = read_micros(refusal.details.get("required_usd"))
    if not required:
        return False
    try:
        reply = yield from session.api.json(Call(routes.BALANCE))
    except (APIError, APIConnectionError):
        return False
    balance = dig(reply, "data", "balance_usd_micros")
    return type(balance) is int and balance >= required
