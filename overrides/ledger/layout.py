"""
The names of records and the indexes that list them. All of this is a stored format.

A record's name is `scope/kind/rest`, where the scope stands for one base URL and one namespace. An
index is a sorted list of entries. An entry is a time in microseconds followed by a record's name.
"""

from __future__ import annotations

import hashlib
from typing import Any, TypeAlias

#: The format of the tables, the Redis keys and the records.
VERSION = 2
#: How many characters of an index entry are its time.
TIME_DIGITS = 16
#: It sorts after every index entry.
END = "~"

Document: TypeAlias = dict[str, Any]


def scope_of(base_url: str, namespace: str) -> str:
    return hashlib.sha256(f"{base_url}\n{namespace}".encode()).hexdigest()[:24]


def accounts_of(scope: str, business_id: str | None, budget_periods: list[str]) -> list[str]:
    """Name the totals that a claim counts in: its business id's first, then its budgets'."""
    accounts = [f"{scope}/budget/{period}" for period in budget_periods]
    return [f"{scope}/account/{business_id}", *accounts] if business_id else accounts


def index_id(scope: str, *words: str) -> int:
    """Return the short id of an index. Two could share an id, so readers check what they find."""
    text = "\n".join([scope, *words]).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)


def time_prefix(seconds: float) -> str:
    """Return the start of the index entries for this time."""
    return f"{min(max(int(seconds * 1e6), 0), 10**TIME_DIGITS - 1):0{TIME_DIGITS}}"


def index_changes(
    name: str, old: Document | None, new: Document | None
) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """Return the (index id, entry) pairs to remove and to add when a record changes."""
    scope, kind, _ = name.split("/", 2)
    old_entry, old_indexes = _listing(scope, kind, name, old)
    new_entry, new_indexes = _listing(scope, kind, name, new)
    unchanged = old_indexes & new_indexes if old_entry == new_entry else set()
    return (
        [(index_id(scope, *words), old_entry) for words in old_indexes - unchanged],
        [(index_id(scope, *words), new_entry) for words in new_indexes - unchanged],
    )


def _listing(
    scope: str, kind: str, name: str, record: Document | None
) -> tuple[str, set[tuple[str, ...]]]:
    if record is None or "unreadable" in record:
        return "", set()
    if kind == "claim":
        return time_prefix(record["created_at"]) + name, _claim_indexes(scope, record)
    indexes: set[tuple[str, ...]] = set()
    if kind == "account":
        indexes.add(("accounts",))
    elif kind == "document":
        indexes.add(("documents", record["kind"]))
        if record["claim_keys"] is not None:
            indexes.add(("documents of claims",))
    return time_prefix(0) + name, indexes


def _claim_indexes(scope: str, claim: Document) -> set[tuple[str, ...]]:
    indexes: set[tuple[str, ...]] = {("claims",)}
    indexes.update(("tag", name, value) for name, value in claim.get("tags", {}).items())
    if claim["state"] != "accepted":  # nearly all are accepted; those use the "claims" index
        indexes.add(("state", claim["state"]))
    if claim["job_id"]:
        indexes.add(("job", claim["job_id"]))
    if claim["business_id"]:
        indexes.add(("business id", claim["business_id"]))
    if claim["state"] != "refused" and claim["cost_micros"] is None:
        accounts = accounts_of(scope, claim["business_id"], claim.get("budget_periods", []))
        indexes.update([("unsettled",), *(("unsettled", account) for account in accounts)])
    return indexes
