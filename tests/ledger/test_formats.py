"""
What a release stored opens in every later one.

The files in `formats/` were written by the release of their version, and are never changed.
"""

import json
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
import redis as redis_py

from sume_client import Budget, BudgetExceededError, OutcomeUnknownError
from sume_client.overrides.ledger.store import index_id
from tests.support.orders import teaser, video

FORMATS = Path(__file__).with_name("formats")
WHOSE = {"base_url": "https://api.example.test", "namespace": "shop"}
ORDER = {"business_id": "order-42"}


def restore(url, version=1):
    def read(ending):
        return (FORMATS / f"ledger-{version}.{ending}").read_text(encoding="utf-8")

    if url.startswith("postgres"):
        script = read("postgres.sql" if version > 1 else "sql")
        with psycopg.connect(url, client_encoding="UTF8") as connection:
            connection.execute(script.replace("name TEXT", 'name TEXT COLLATE "C"'))
    elif url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(read("sqlite.sql" if version > 1 else "sql"))
    else:
        with redis_py.Redis.from_url(url) as connection:
            for command in json.loads(read("redis.json")):
                connection.execute_command(*command)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_ledger_opens_whole(fake, connect, durable_ledger, version):
    """Its receipts, open claim, budget and upload all still do their work."""
    restore(durable_ledger, version)
    sume = connect(ledger=durable_ledger, **WHOSE)
    assert [claim.state for claim in sume.ledger.claims()] == [
        "accepted",
        "accepted",
        "open",
        "refused",
    ]
    assert sume.upload(b"a cup", filename="cup.png").endswith("/cup.png")
    assert video(sume, **ORDER).id.startswith("job_") and teaser(sume, **ORDER).id.startswith(
        "run_"
    )
    assert fake.requests == []
    spend = sume.ledger.spend("order-42")
    assert (spend.budget_usd, spend.settled_usd, spend.reserved_usd) == (7, Decimal("0.80"), 4)
    with pytest.raises(OutcomeUnknownError):
        teaser(sume, take=1, **ORDER)
    with pytest.raises(BudgetExceededError):
        teaser(sume, generation_spend_cap_usd=3, **ORDER)
    assert [request.kind for request in fake.requests].count("poll") == 1  # the unsettled run
    assert teaser(sume, take=2, **ORDER).id == fake.charges[0].id


@pytest.mark.parametrize("version", [2, 3])
def test_stored_budgets_and_indexes_are_found(fake, durable_ledger, version):
    """Totals, tags, jobs and documents are found under the names that they were stored with."""
    restore(durable_ledger, version)
    with fake.client(ledger=durable_ledger, **WHOSE) as sume:
        claims = sume.ledger.claims(tags={"tenant": "acme"})
        assert (len(claims), claims[0].model) == (4, "kling-4")
        assert sume.ledger.find(claims[0].job_id) == claims[0]
        assert sume.ledger.claims(state="open", **ORDER) == claims[2:3]
        for budget in Budget("tenant:주문", 1, "month", "Asia/Seoul"), Budget("everyone", 1):
            assert sume.ledger.spend(budget, at=claims[0].created_at).total_usd == Decimal("4.80")
        assert [spend.business_id for spend in sume.ledger.spends()] == ["order-42"]
        assert list(sume._session.ledger.iter_documents("sample")) == [("a", {"version": 1})]
        assert sume._session.ledger.store.count(index_id("", "scopes")) == 1


def test_the_fingerprint_of_an_api_key_is_frozen(fake, connect, sqlite_ledger, tmp_path):
    """With no namespace, it is what finds a user's records."""
    connect(
        ledger=sqlite_ledger, api_key="sume_live_a", base_url=WHOSE["base_url"]
    ).ledger.set_budget("a", 1)
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as connection:
        names = connection.execute("SELECT name FROM sume_ledger").fetchall()
    assert ("eaefb43c52fc05797b0e8856/account/a",) in names


def test_a_version_1_receipt_resumes(sume):
    """Every field is kept."""
    saved = json.loads((FORMATS / "receipt-1.json").read_bytes())
    receipt = sume.resume(saved)
    assert {name: getattr(receipt, name) for name in saved.keys() - {"version"}} == {
        name: value for name, value in saved.items() if name != "version"
    }
