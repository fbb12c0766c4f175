"""Loads many claims into a ledger quickly, in the form that paid calls leave them."""

import hashlib
import sqlite3
import time
from contextlib import closing
from functools import cache

from sume_client.overrides.ledger.records import record_of
from sume_client.overrides.ledger.store import Transaction
from sume_client.testing import FakeSume
from tests.support.orders import video

#: Each business id has this many claims.
CLAIMS_PER_ORDER = 4
#: The claims are a second apart, and the last was made at about this time.
LOADED_AT = time.time()


def job_id(number):
    return f"job_{_digest(number)[:32]}"


def business_id(number):
    return f"order-{number // CLAIMS_PER_ORDER}"


def fill(sume, claims):
    """Copy one real, settled claim under other keys, job ids, business ids and tenants."""
    ledger = sume._session.ledger
    store = ledger.store
    ledger.now()  # creates the tables
    batches = (_batch(ledger.scope, start, claims) for start in range(0, claims, 500))
    if not store.label.startswith("sqlite"):
        for batch in batches:
            store._run(lambda batch=batch: store._commit(batch))
        return
    store.close()
    with closing(sqlite3.connect(store.path)) as file:
        file.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -1000000"
        )
        for batch in batches:
            store._write(lambda statement, *values: file.execute(statement, values), batch)
        file.commit()


def _batch(scope, start, claims):
    transaction, template = Transaction(), _template()
    for number in range(start, min(start + 500, claims)):
        order, digest = business_id(number), _digest(number)
        key, account = f"{order}:{digest}", f"{scope}/account/{order}"
        transaction.written[f"{scope}/claim/{key}"] = template | {
            "key": key,
            "sent_key": key,
            "digest": digest,
            "business_id": order,
            "job_id": job_id(number),
            "created_at": LOADED_AT - claims + number,
            "tags": {"tenant": f"tenant-{number // CLAIMS_PER_ORDER % 100}"},
        }
        transaction.written[account] = {"business_id": order}
        transaction.add(account, 0, template["cost_micros"])
    return transaction


@cache
def _template():
    sume = FakeSume().client(ledger="memory://")
    video(sume).wait()
    return record_of(*sume.ledger.claims())


def _digest(number):
    return hashlib.sha256(str(number).encode()).hexdigest()
