"""
From formats 1 and 2 to format 3. Each scope gains a record that lists it. The records of format 1
also gain index entries, and the totals move out of each account's record.
"""

import json
from collections.abc import Iterable, Mapping

from .store import DAMAGE, Document, Transaction, listings

#: How many records one step of an upgrade converts.
BATCH = 500


def convert(
    names: Iterable[str], format_1: Mapping[str, str], recount: bool = False
) -> Transaction:
    """
    Return the change that lists the scopes of these names and converts the records of format 1.
    Pass `recount` if their totals are wrong: they are then added up again from the claims.
    """
    change = Transaction()
    change.written = {f"{name.partition('/')[0]}/scope/": {} for name in names}
    for name, text in format_1.items():
        try:
            change.written[name] = _convert(name, json.loads(text), change, recount)
        except DAMAGE:
            # Keep the damaged record. Only the calls that need it will fail.
            change.written[name] = {"unreadable": text}
    return change


def _convert(name: str, record: Document, into: Transaction, recount: bool) -> Document:
    listings(name, record)  # raises if a field that the indexes need is missing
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
