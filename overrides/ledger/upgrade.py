"""
From format 1 to format 2. Records keep their names. Claims gain index entries, and the totals
move out of each account's record.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from .store import Document, OldRecord, Store, Transaction, index_changes

#: How many records one step of an upgrade converts.
BATCH = 500


def convert(records: Iterable[OldRecord], into: Transaction, *, recount: bool = False) -> None:
    """
    Add the format 2 form of each record to `into`. Pass `recount` if the stored totals are wrong:
    they are then added up again from the claims.
    """
    for name, text in records:
        try:
            into.written[name] = _convert(name, json.loads(text), into, recount)
        except (ValueError, TypeError, KeyError, AttributeError):
            # Keep the damaged record. Only the calls that need it will fail.
            into.written[name] = {"unreadable": text}


def copy_old_ledger(source: Store, scope: str, target: Store) -> None:
    """Copy one scope of a format 1 ledger into an empty store. The source is only read."""
    for batch in source.old_records(scope):

        def change(transaction: Transaction, batch: list[OldRecord] = batch) -> None:
            # A Redis scan may return a record twice.
            convert({old for old in batch if old.name not in transaction.found}, transaction)

        target.update([old.name for old in batch], change)


def _convert(name: str, record: Document, into: Transaction, recount: bool) -> Document:
    index_changes(name, None, record)  # raises if a field that the indexes need is missing
    scope, kind, _ = name.split("/", 2)
    if kind == "account":
        totals = int(record.pop("reserved_micros")), int(record.pop("settled_micros"))
        if not recount:
            into.add(name, *totals)
    elif kind == "claim" and recount and record["business_id"] and record["state"] != "refused":
        cost = record["cost_micros"]
        totals = (record["hold_micros"], 0) if cost is None else (0, cost)
        into.add(f"{scope}/account/{record['business_id']}", *totals)
    return record
