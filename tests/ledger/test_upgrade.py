"""Ledgers that the first release wrote, and its workers during a rolling deploy."""

import os
import pickle
import signal
import subprocess
from decimal import Decimal

import pytest

from sume_client import LedgerError
from sume_client.overrides.ledger import upgrade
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


@pytest.fixture(scope="module")
def run_old():
    """Evaluates an expression in a process that runs the release."""
    with start_released(WORKER, stdin=subprocess.PIPE) as worker:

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
    """The claims also equal those that the release pickled."""
    old("video(sume, business_id='주문 é').wait().id, sume.ledger.set_budget('empty', 1)")
    job_id = old("teaser(sume, business_id='a', idempotency_key='my key').id")
    fake.faults.drop().error("invalid_request")
    assert old("teaser(sume, business_id='a')") == "ReplyLostError"
    assert old("teaser(sume, business_id='b')") == "BadRequestError"
    url = old("sume.upload(b'cup', filename='cup.png')")
    claims, spends = old("sume.ledger.claims(), sume.ledger.spends()")
    assert (len(claims), len(spends)) == (4, 4)

    assert (new.ledger.claims(), new.ledger.spends()) == (claims, spends)
    assert new.ledger.claims(state="open") == new.ledger.claims(business_id="a")[1:] == claims[2:3]
    assert new.ledger.find(job_id).key == "my key"
    assert new.upload(b"cup", filename="cup.png") == url
    teaser(new, business_id="a").wait()
    assert (len(fake.charges), new.ledger.spend("a").total_usd) == (3, 4)


def test_an_upgrade_while_an_old_worker_is_sending(fake, old, new):
    """It cannot record its receipt, and its open claim leads the new worker to the same job."""
    fake.faults.call(lambda _: new.ledger.claims())
    job_id = old("teaser(sume, business_id='a').id")
    [claim] = new.ledger.claims(state="open")
    assert old("sume.ledger.spend('a')") == "LedgerError"
    new._session.ledger.end_send(claim, *claim.senders, had_no_effect=False)  # or wait 12 seconds
    assert (teaser(new, business_id="a").id, len(fake.charges)) == (job_id, 1)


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


@pytest.mark.parametrize("batches", [1, 2, 4])
def test_a_killed_upgrade_finishes_on_the_next_open(fake, durable_ledger, batches):
    """The process dies in the middle of a batch. Each total is then counted exactly once."""
    restore(durable_ledger)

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
    assert len(raw.records(durable_ledger)) == 7


def test_many_workers_upgrade_at_once(fake, durable_ledger):
    """Each sees the whole ledger."""
    restore(durable_ledger)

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
