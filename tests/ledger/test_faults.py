"""A ledger that cannot be written stops the call, and one that fails later hides no receipt."""

import sqlite3
import sys
import traceback
import warnings
from contextlib import closing
from functools import partial

import httpx
import psycopg
import pytest
import redis as redis_py

from sume_client import InputError, LedgerError, LedgerWarning, OutcomeUnknownError
from tests.support.orders import output, start, teaser
from tests.support.servers import free_port


@pytest.fixture(params=["postgres", "redis"])
def server(request):
    server = request.getfixturevalue(request.param)
    yield server
    server.restart()


def test_a_corrupt_file_stops_the_call(fake, connect, sqlite_ledger, tmp_path):
    """It is left as it is, to be restored."""
    (tmp_path / "ledger.db").write_bytes(b"not a database" * 100)
    with pytest.raises(LedgerError, match=r"not a database.*do not delete") as caught:
        teaser(connect(ledger=sqlite_ledger))
    assert caught.value.idempotency_key and not caught.value.retryable and fake.requests == []
    assert (tmp_path / "ledger.db").read_bytes() == b"not a database" * 100


@pytest.mark.parametrize(
    ("hinder", "cause"),
    [
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))", "disk"),
        # The superuser can write anywhere, so become somebody else once all is imported.
        (
            "import os; os.chdir(folder); os.chmod('.', 0o555); os.getuid() or os.setuid(65534)",
            "denied",
        ),
    ],
    ids=["no room", "read-only folder"],
)
def test_a_file_that_cannot_be_written_stops_the_call(
    fake, socket_options, sqlite_ledger, tmp_path, hinder, cause
):
    """The error gives the system's reason."""
    script = f"""
        from contextlib import suppress
        from sume_client import LedgerError
        folder = {str(tmp_path)!r}
        # A call imports modules, which another user may not be allowed to read. So make one first.
        # Its ledger is a folder, which cannot be opened, and nothing is sent.
        with suppress(LedgerError):
            teaser(Sume(**dict(options, ledger="sqlite:///" + folder)))
        {hinder}
        try:
            teaser(sume)
        except LedgerError as error:
            print(str(error).partition("Check that")[0])
    """
    options = {"api_key": fake.api_key, "ledger": sqlite_ledger, **socket_options}
    assert cause in output(start(script, "sync", **options))
    assert fake.requests == []


def test_a_server_that_is_down_gives_a_retryable_error(fake, connect, server):
    """Nothing is sent until it is back, and then its records are there."""
    sume = connect(ledger=server.url())
    first = teaser(sume)
    server.crash()
    with pytest.raises(LedgerError, match="server is up") as caught:
        teaser(sume, take=1)
    assert caught.value.retryable
    server.start()
    assert (teaser(sume).id, len(fake.requests)) == (first.id, 1)
    server.restart()  # and a restart between two calls goes unnoticed
    assert teaser(sume, take=1).id == fake.charges[1].id


def test_a_failure_after_sume_accepted_hides_no_receipt(fake, connect, server):
    """The caller gets the receipt and a warning, and the open claim guards the repeat."""
    sume = connect(ledger=server.url())
    fake.faults.call(lambda _: server.crash())
    with pytest.warns(LedgerWarning, match="keep the receipt"):
        receipt = teaser(sume)
    with warnings.catch_warnings(action="error", category=LedgerWarning):
        assert receipt.wait().id == fake.charges[0].id
    server.start()
    assert [claim.state for claim in sume.ledger.claims()] == ["open"]


@pytest.mark.filterwarnings("ignore::sume_client.LedgerWarning")
def test_a_failure_after_a_lost_reply_is_an_unknown_outcome(connect, server):
    """The error must not suggest that nothing was bought."""

    def lose_both(request):
        server.crash()
        raise httpx.ReadTimeout("lost")

    with pytest.raises(OutcomeUnknownError, match="cannot be used"):
        teaser(connect(ledger=server.url(), transport=httpx.MockTransport(lose_both)))


def test_a_newer_format_is_refused(fake, connect, durable_ledger):
    """Every time, and nothing is sent."""
    connect(ledger=durable_ledger).ledger.claims()
    if durable_ledger.startswith("redis"):
        with redis_py.Redis.from_url(durable_ledger) as other:
            other.set("sume:version", 4)
    else:
        is_file = durable_ledger.startswith("sqlite")
        other = sqlite3.connect(durable_ledger[10:]) if is_file else psycopg.connect(durable_ledger)
        with closing(other):
            other.execute("UPDATE sume_ledger_version SET version = 4")
            other.commit()
    sume = connect(ledger=durable_ledger)
    for _ in range(2):
        with pytest.raises(LedgerError, match=r"format 4.*Upgrade") as caught:
            teaser(sume)
        assert not caught.value.retryable
    assert fake.requests == []


def test_a_wrong_redis_password_is_not_retryable(connect, redis):
    """redis-py calls it a connection error."""
    with pytest.raises(LedgerError, match="password") as caught:
        teaser(connect(ledger=redis.url().replace("//", "//nobody:hunter2@")))
    assert not caught.value.retryable


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
@pytest.mark.parametrize(
    "rest",
    [
        "me:hunter2@127.0.0.1:{port}/0",
        "me:hunter2%zz@127.0.0.1:{port}/0",
        "me:a/hunter2@127.0.0.1:{port}/0",
        "me:a@hunter2@127.0.0.1:{port}/0",
        "me:hunter2@127.0.0.1:port/0",
        "me:hunter2@[::1/0",
        "me:hunter2",
        "127.0.0.1:{port}/0&password=hunter2",
        "127.0.0.1:{port},password=hunter2",
        "127.0.0.1:{port}/0?password=hunter2",
        "127.0.0.1:{port}/0?password=hunter2&colour=red",
    ],
)
def test_a_password_is_never_shown(fake, scheme, rest):
    """Not in a repr, an error or the errors behind it."""
    shown = ""
    with pytest.raises((LedgerError, InputError)) as caught:
        sume = fake.client(ledger=f"{scheme}://{rest.format(port=free_port())}")
        shown = repr(sume)
        teaser(sume)
    assert "hunter2" not in shown + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("driver", "extra"), [("psycopg", "postgres"), ("redis", "redis")])
def test_a_missing_driver_names_its_extra(fake, monkeypatch, driver, extra):
    """When the client is made."""
    monkeypatch.setitem(sys.modules, driver, None)
    monkeypatch.delitem(sys.modules, f"sume_client.overrides.ledger.{extra}", raising=False)
    with pytest.raises(InputError, match=rf"sume-typed-client\[{extra}\]"):
        fake.client(ledger=f"{extra}://127.0.0.1:1/0")


def test_a_commit_whose_reply_is_lost_counts_once(fake, connect, sqlite_ledger, monkeypatch):
    """Each step is then run again, and counts once."""
    losses = []

    class Forgetful(sqlite3.Connection):
        def __exit__(self, *exc_info):
            super().__exit__(*exc_info)
            if self.total_changes:
                losses.append(self)
                raise sqlite3.OperationalError("connection lost")

    connect(ledger=sqlite_ledger).ledger.claims()
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Forgetful))
    sume = connect(ledger=sqlite_ledger)
    sume.ledger.claims()
    fake.faults.error("overloaded")
    teaser(sume, business_id="order").wait()
    spend = sume.ledger.spend("order")
    assert (spend.reserved_usd, spend.settled_usd, len(fake.charges)) == (0, 2, 1)
    assert len(losses) == 5  # claim, leave, claim, accept, settle
