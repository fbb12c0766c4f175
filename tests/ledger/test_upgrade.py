"""Ledgers that earlier releases wrote, and their workers that are still running."""

import os
import pickle
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import pytest

from sume_client import LedgerError
from sume_client.overrides.cli import main
from sume_client.overrides.ledger import upgrade
from sume_client.overrides.ledger.store import index_id, scope_of
from sume_client.overrides.ledger.urls import open_store
from tests.ledger import raw
from tests.ledger.test_formats import ORDER, WHOSE, restore
from tests.ledger.test_processes import in_children, succeed
from tests.support.orders import teaser, video
from tests.support.released import start_released

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

WORKER = """
    import pickle, sys, warnings
    from sume_client import Sume, SumeError
    from tests.support.orders import teaser, video
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        try:
            result = eval(line)
        except SumeError as error:
            result = type(error).__name__
        print(pickle.dumps(result).hex(), flush=True)
"""
FORMATS = {"0.1.0": 1, "0.2.0": 2}


@pytest.fixture(scope="module", params=FORMATS)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def run_old(release):
    """Evaluates an expression in a process that runs the release."""
    with start_released(WORKER, release=release, stdin=subprocess.PIPE) as worker:

        def run_old(expression):
            print(expression, file=worker.stdin, flush=True)
            return pickle.loads(bytes.fromhex(worker.stdout.readline()))

        yield run_old


@pytest.fixture
def old(run_old, fake, socket_options, durable_ledger):
    """Like `run_old`, with a connected client named `sume`."""
    options = {
        "api_key": fake.api_key,
        "ledger": durable_ledger,
        "base_url": socket_options["base_url"],
    }
    run_old(f"globals().update(sume=Sume(max_retries=0, budget_usd=5, **{options!r}))")
    assert run_old("sume.ledger.claims()") == []
    yield run_old
    run_old("sume.close()")


@pytest.fixture
def new(fake, socket_options, durable_ledger):
    with fake.client(ledger=durable_ledger, budget_usd=5, **socket_options) as sume:
        yield sume


def test_every_claim_upload_and_total_is_kept(fake, old, new):
    """Each field that the release had is unchanged."""
    old("video(sume, business_id='주문 é').wait().id, sume.ledger.set_budget('empty', 1)")
    job_id = old("teaser(sume, business_id='a', idempotency_key='my key').id")
    fake.faults.drop().error("invalid_request")
    assert old("teaser(sume, business_id='a')") == "ReplyLostError"
    assert old("teaser(sume, business_id='b')") == "BadRequestError"
    url = old("sume.upload(b'cup', filename='cup.png')")
    before = old("[vars(each) for each in sume.ledger.claims() + sume.ledger.spends()]")
    claims = new.ledger.claims()
    assert len(before) == 8
    for fields, each in zip(before, claims + new.ledger.spends(), strict=True):
        assert fields.items() <= vars(each).items()
    assert new.ledger.claims(state="open") == new.ledger.claims(business_id="a")[1:] == claims[2:3]
    assert new.ledger.find(job_id).key == "my key"
    assert new.upload(b"cup", filename="cup.png") == url
    teaser(new, business_id="a").wait()
    assert (len(fake.charges), new.ledger.spend("a").total_usd) == (3, 4)


def test_an_old_worker_buys_nothing_after_the_upgrade(fake, release, old, new, durable_ledger):
    """Neither on the connection that it had, nor on a new one."""
    old("teaser(sume, business_id='a').id")
    new.ledger.claims()
    # On Redis, format 1 checks nothing but the records of the call. See the next test.
    is_unchecked = release == "0.1.0" and durable_ledger.startswith("redis")
    for business_id in "a" if is_unchecked else "b", "c":
        assert old(f"teaser(sume, business_id={business_id!r}, take=1).id") == "LedgerError"
    assert (len(fake.submits), raw.stored_version(durable_ledger)) == (1, 3)


def test_a_format_1_record_that_came_after_the_upgrade_is_not_overlooked(fake, redis):
    """Its call fails until the upgrade is run again, as the error says."""
    url = redis.url()
    with fake.client(ledger=url, **WHOSE) as sume:
        sume.ledger.claims()
        restore(url)
        raw.run_redis(url, "SET", "sume:version", 3)
        with pytest.raises(LedgerError, match="SET sume:upgrading yes"):
            teaser(sume, **ORDER)
        raw.run_redis(url, "SET", "sume:upgrading", "yes")
        teaser(sume, **ORDER)
        assert (fake.requests, sume.ledger.spend("order-42").reserved_usd) == ([], 4)


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_an_old_commit_that_was_on_its_way_is_refused(fake, run_old, socket_options, proxy):
    """The worker read before the upgrade, so only the commit itself can stop it."""
    options = {"api_key": fake.api_key, "base_url": socket_options["base_url"]}
    run_old(f"globals().update(sume=Sume(ledger={proxy.url!r}, **{options!r}))")
    run_old("teaser(sume).id")
    before = proxy.round_trips
    run_old("teaser(sume, take=1).id")
    proxy.freeze(after=proxy.round_trips - before - 3)  # all but the claim and the receipt
    with ThreadPoolExecutor(1) as threads, fake.client(ledger=proxy.direct_url) as new:
        call = threads.submit(run_old, "teaser(sume, take=2).id")
        assert proxy.is_holding.wait(60)
        new.ledger.claims()
        proxy.thaw()
        assert (call.result(), len(fake.submits)) == ("LedgerError", 2)
    run_old("sume.close()")


def test_every_scope_is_listed(old, fake, socket_options, durable_ledger):
    """Whatever kind of record it has."""
    base_url = socket_options["base_url"]
    for namespace, use in {
        "one": "teaser({}).id",
        "two": "{}.ledger.set_budget('a', 1)",
        "three": "{}.upload(b'cup', filename='cup.png')",
    }.items():
        options = {"base_url": base_url, "ledger": durable_ledger, "namespace": namespace}
        old(use.format(f"Sume(api_key={fake.api_key!r}, **{options!r})"))
    with closing(open_store(durable_ledger)) as store:
        listed = {row.name: row.record for row in store.page(index_id("", "scopes"), 10)}
    assert listed == {f"{scope_of(base_url, name)}/scope/": {} for name in ("one", "two", "three")}


def test_an_upgrade_while_an_old_worker_is_sending_loses_no_job(fake, old, new):
    """It cannot record its receipt, and its open claim leads the new worker to the same job."""
    fake.faults.call(lambda _: new.ledger.claims())
    job_id = old("teaser(sume, business_id='a').id")
    [claim] = new.ledger.claims(state="open")
    assert old("sume.ledger.spend('a')") == "LedgerError"
    new._session.ledger.end_send(claim, *claim.senders, had_no_effect=False)  # or wait 12 seconds
    assert (teaser(new, business_id="a").id, len(fake.charges)) == (job_id, 1)


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
@pytest.mark.parametrize("outcome", ["job", "nothing", "reconcile"])
def test_an_old_claim_that_was_accepted_with_no_job_can_be_closed(fake, old, new, outcome):
    """The release stored a reply of `{}` that way."""
    fake.faults.rewrite(lambda _: {})
    assert old("video(sume, business_id='a').id") == ""
    [claim], [charge] = new.ledger.claims(), fake.charges
    if outcome == "nothing":
        assert new.ledger.resolve(claim.key, nothing_bought=True).state == "refused"
        assert new.ledger.spend("a").total_usd == 0
        return
    if outcome == "job":
        new.ledger.resolve(claim.key, job_id=charge.id)
    assert new.ledger.reconcile().settled == [claim.key]
    assert video(new, business_id="a").id == new.ledger.find(charge.id).job_id


@pytest.mark.parametrize(("version", "batches"), [(1, 1), (1, 2), (1, 4), (2, 1)])
def test_a_killed_upgrade_finishes_on_the_next_open(fake, durable_ledger, version, batches):
    """The process dies in the middle of a batch. Each total is then counted exactly once."""
    restore(durable_ledger, version)

    def upgrade_and_die(_):
        convert, calls = upgrade.convert, []

        def convert_then_die(*args, **options):
            calls.append(None)
            if len(calls) == batches:
                os.kill(os.getpid(), signal.SIGKILL)
            return convert(*args, **options)

        upgrade.BATCH, upgrade.convert = 1, convert_then_die
        fake.client(ledger=durable_ledger).ledger.claims()

    [child] = in_children(1, upgrade_and_die)
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    with fake.client(ledger=durable_ledger, **WHOSE) as sume:
        spend = sume.ledger.spend("order-42")
        assert (spend.budget_usd, spend.settled_usd, spend.reserved_usd) == (7, Decimal("0.8"), 4)
        assert len(sume.ledger.claims(**ORDER)) == 4
    with closing(open_store(durable_ledger)) as store:
        assert store.count(index_id("", "scopes")) == 1


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_an_upgrade_that_the_last_release_left_unfinished_is_finished(
    fake, run_old, durable_ledger
):
    """That ledger has records of both old formats."""
    restore(durable_ledger)
    script = f"""
from sume_client.overrides.ledger import redis, sql, urls
sql.BATCH = redis.BATCH = 1
store = urls.open_store({durable_ledger!r})
steps = store._run(store._set_up, set_up=False)
next(steps), next(steps)
store.close()
"""
    run_old(f"exec({script!r})")
    assert raw.stored_version(durable_ledger) == 2
    with fake.client(ledger=durable_ledger, **WHOSE) as sume:
        assert (len(sume.ledger.claims()), sume.ledger.spend("order-42").reserved_usd) == (4, 4)


@pytest.mark.parametrize("version", [1, 2])
def test_many_workers_upgrade_at_once(fake, durable_ledger, version):
    """Each sees the whole ledger."""
    restore(durable_ledger, version)

    def check(_):
        upgrade.BATCH = 1
        ledger = fake.client(ledger=durable_ledger, **WHOSE).ledger
        assert (len(ledger.claims()), ledger.spend("order-42").reserved_usd) == (4, 4)

    assert succeed(in_children(4, check))


def test_a_damaged_old_record_does_not_stop_the_upgrade(fake, sqlite_ledger):
    """Only the calls that need it fail."""
    restore(sqlite_ledger)
    raw.run_sql(sqlite_ledger, "UPDATE sume_ledger SET document = '{' WHERE name LIKE '%account%'")
    with fake.client(ledger=sqlite_ledger, **WHOSE) as sume:
        teaser(sume, business_id="another")
        with pytest.raises(LedgerError, match="damaged"):
            teaser(sume, take=9, **ORDER)


def test_reading_commands_leave_an_old_ledger_to_its_workers(
    fake, release, old, socket_options, durable_ledger, monkeypatch, capsys
):
    """They say how to upgrade it, and until then the old worker goes on buying."""
    monkeypatch.setenv("SUME_API_KEY", fake.api_key)
    job_id = old("teaser(sume, business_id='a').id")
    settings = ["--ledger", durable_ledger, "--base-url", socket_options["base_url"]]
    for line in "ledger list", "ledger spend", "ledger prune --older-than 0s --dry-run", "doctor":
        assert (main([*line.split(), *settings]) == 0) == (line == "doctor")
        printed = "".join(capsys.readouterr())
        assert f"has format {FORMATS[release]}" in printed and "ledger reconcile" in printed
    assert raw.stored_version(durable_ledger) == FORMATS[release]
    assert old("teaser(sume, business_id='a', take=1).id") == fake.charges[1].id
    assert main(["ledger", "reconcile", *settings]) == main(["ledger", "list", *settings]) == 0
    assert job_id in capsys.readouterr().out
