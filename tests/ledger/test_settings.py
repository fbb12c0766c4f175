"""Any encoding, role, schema or URL either works or is refused before anything is sent."""

import itertools
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
import redis as redis_py

from sume_client import Budget, BudgetExceededError, InputError, LedgerError
from sume_client.overrides.cli import main
from tests.ledger.raw import records, redis_settings, redis_user, run_redis, run_sql
from tests.ledger.test_formats import WHOSE, restore
from tests.support.orders import teaser, video
from tests.support.servers import NotInstalled, PgBouncer, Redis, free_port

NUMBERS = itertools.count()


def new_database(postgres, encoding="UTF8"):
    name = f"settings{next(NUMBERS)}"
    statement = f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
    run_sql(postgres.url(), statement)
    return f"postgresql://sume@127.0.0.1:{postgres.port}/{name}"


def new_role(url):
    """Make a role with a schema of its own name. Return its name and its URL."""
    name = f"worker{next(NUMBERS)}"
    run_sql(url, f"CREATE ROLE {name} LOGIN; CREATE SCHEMA AUTHORIZATION {name}")
    return name, url.replace("sume@", f"{name}@")


@pytest.fixture
def doctor(capsys):
    def doctor(url):
        main(["doctor", "--ledger", url, "--namespace", "shop"])
        lines = capsys.readouterr().out.splitlines()
        return next(line for line in lines if line.split()[1] == "ledger")

    return doctor


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_any_encoding_works(fake, connect, postgres, encoding):
    """One of five $2 runs fits a $3 budget, under names that the encoding cannot hold."""
    url, name = new_database(postgres, encoding), "주문-1\x7f"
    sume = connect(ledger=url, budget_usd=3, budgets=[Budget(name, 9)], tags={name: name})
    for take in [*range(5), 0]:
        with suppress(BudgetExceededError):
            teaser(sume, business_id=name, take=take)
    assert len(fake.submits) == len(sume.ledger.claims(business_id=name, tags={name: name})) == 1
    assert [(spend.business_id, spend.total_usd) for spend in sume.ledger.spends()] == [(name, 2)]
    assert sume.ledger.find(name) is None


def test_an_upgrade_repairs_the_totals_of_a_sql_ascii_database(fake, postgres):
    """The release lost them there, so they are added up from the claims."""
    url = new_database(postgres, "SQL_ASCII")
    restore(url)
    run_sql(url, "UPDATE sume_ledger SET document = replace(document, ': 4000000', ': 0')")
    with fake.client(ledger=url, **WHOSE) as sume:
        assert sume.ledger.spend("order-42").reserved_usd == 4


def test_two_roles_do_not_get_two_ledgers(fake, connect, postgres, doctor):
    """The second role is refused, by `doctor` too, until it follows the advice."""
    url = new_database(postgres)
    (first, first_url), (second, second_url) = new_role(url), new_role(url)
    receipt = teaser(connect(ledger=first_url))
    assert f"the table {first}.sume_ledger" in doctor(first_url)
    option = f"?options=-csearch_path%3D{first}"
    with pytest.raises(LedgerError, match="two ledgers") as caught:
        teaser(connect(ledger=second_url))
    assert option in str(caught.value) and doctor(second_url).startswith("failed")
    run_sql(url, f"GRANT USAGE ON SCHEMA {first} TO {second}")
    run_sql(url, f"GRANT ALL ON ALL TABLES IN SCHEMA {first} TO {second}")
    assert (teaser(connect(ledger=second_url + option)).id, len(fake.submits)) == (receipt.id, 1)


def test_a_role_that_could_use_the_old_tables_can_use_the_new(fake, postgres):
    """It cannot run the upgrade itself. Once the owner has, it needs no new grant."""
    url = postgres.url()
    restore(url)
    role, role_url = new_role(url)
    schema = url.rpartition("%3D")[2]
    run_sql(url, f"GRANT USAGE ON SCHEMA {schema} TO {role}")
    run_sql(url, f"GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA {schema} TO {role}")
    with fake.client(ledger=role_url) as worker, fake.client(ledger=url) as owner:
        with pytest.raises(LedgerError, match=r"permission denied.*must own them"):
            teaser(worker)
        owner.ledger.claims()
        teaser(worker, business_id="a").wait()
        assert owner.ledger.spend("a").settled_usd == 2


def test_server_defaults_do_not_weaken_a_budget(fake, postgres):
    """The URL sets a stricter isolation level, and has an @ in an option."""
    url = postgres.url() + "%20-cdefault_transaction_isolation%3Dserializable&application_name=a@b"
    with fake.client(ledger=url, budget_usd=6) as sume, ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(teaser, sume, business_id="a", take=take) for take in range(8)]
        errors = [type(call.exception()) for call in calls]
        assert run_sql(
            postgres.url(), "SELECT 1 FROM pg_stat_activity WHERE application_name='a@b'"
        )
    assert (len(fake.charges), errors.count(BudgetExceededError)) == (3, 5)


def test_a_wrong_role_is_reported_with_its_cause(fake, postgres):
    """The call does not wait for the timeout."""
    with pytest.raises(LedgerError, match='role "nobody" does not exist') as caught:
        teaser(fake.client(ledger=postgres.url().replace("sume@", "nobody@")))
    assert not caught.value.retryable


@pytest.fixture(scope="module", params=["session", "transaction"])
def pgbouncer(request, postgres):
    try:
        server = PgBouncer(postgres, request.param)
    except NotInstalled as reason:
        pytest.skip(str(reason))
    with server:
        yield server


@pytest.mark.parametrize("first", [0, 1], ids=["direct first", "pooled first"])
def test_a_pooler_that_drops_the_options_leads_to_the_same_ledger(
    fake, connect, postgres, pgbouncer, doctor, first
):
    """A $2 budget buys one $2 run, whichever worker creates the ledger."""
    url = postgres.url()
    urls = [url, pgbouncer.through(url)]
    workers = [connect(ledger=each, budget_usd=2) for each in urls]
    receipt = teaser(workers[first], business_id="a")
    with pytest.raises(BudgetExceededError):
        teaser(workers[not first], business_id="a", take=1)
    assert (teaser(workers[not first], business_id="a").id, len(fake.submits)) == (receipt.id, 1)
    assert f"the table {url.rpartition('%3D')[2]}.sume_ledger" in doctor(urls[1])


def test_a_ledger_that_a_pooler_led_to_is_not_abandoned(fake, connect, postgres, pgbouncer, doctor):
    """Earlier releases made it in the wrong schema. An empty one would buy its calls again."""
    url = new_database(postgres)
    run_sql(url, "CREATE SCHEMA wanted")
    restore(url, 2)
    pooled = pgbouncer.through(url) + "?options=-c%20search_path%3D"
    with pytest.raises(LedgerError, match="Name public in every worker's URL") as caught:
        teaser(connect(ledger=pooled + "wanted", **WHOSE), business_id="order-42")
    assert not caught.value.retryable and doctor(pooled + "wanted").startswith("failed")
    teaser(connect(ledger=pooled + "public", **WHOSE), business_id="order-42")
    assert fake.requests == []


def test_a_pooled_session_that_another_program_changed_leads_to_the_same_ledger(
    fake, connect, postgres, pgbouncer
):
    """In transaction mode, that program's `SET` stays in the session that we get next."""
    url = pgbouncer.through(new_database(postgres))
    sume = connect(ledger=url)
    receipt = teaser(sume)
    run_sql(url, "CREATE SCHEMA other; SET search_path = other")
    assert (teaser(sume).id, len(fake.submits)) == (receipt.id, 1)


def test_threads_behind_a_pooler_keep_to_a_budget(fake, postgres, pgbouncer):
    """Three of sixteen $2 runs fit in $6."""
    url = pgbouncer.through(postgres.url())
    with fake.client(ledger=url, budget_usd=6) as sume, ThreadPoolExecutor(16) as threads:
        calls = [threads.submit(teaser, sume, business_id="a", take=take) for take in range(16)]
        errors = [type(call.exception()) for call in calls]
    assert (len(fake.charges), errors.count(BudgetExceededError)) == (3, 13)


def test_doctor_fails_on_a_read_only_server(fake, connect, postgres, redis, doctor):
    """Claims can still be read there."""
    postgres_url, redis_url = postgres.url(), redis.url()
    for url in postgres_url, redis_url:
        teaser(connect(ledger=url))
    read_only = postgres_url + "%20-cdefault_transaction_read_only%3Don"
    assert len(connect(ledger=read_only).ledger.claims()) == 1
    assert doctor(read_only).startswith("failed")
    with socket.create_server(("127.0.0.1", 0)) as silent_primary:
        run_redis(redis_url, "REPLICAOF", *silent_primary.getsockname())
        try:
            assert len(connect(ledger=redis_url).ledger.claims()) == 1
            assert doctor(redis_url).startswith("failed")
        finally:
            silent_primary.close()
            run_redis(redis_url, "REPLICAOF", "NO", "ONE")


def test_a_full_redis_can_still_be_read(fake, connect, redis):
    """A repeat is answered, and a new call is refused."""
    url = redis.url()
    receipt = teaser(connect(ledger=url), business_id="a")
    with redis_settings(url, maxmemory=1):
        sume = connect(ledger=url)
        assert teaser(sume, business_id="a").id == sume.ledger.claims()[0].job_id == receipt.id
        with pytest.raises(LedgerError, match="maxmemory") as caught:
            teaser(sume, business_id="a", take=1)
        assert (sume.ledger.spend("a").total_usd, len(fake.submits)) == (2, 1)
    assert not caught.value.retryable


def test_a_full_redis_can_be_pruned(connect, redis):
    """The records shrink, and no index entry outlives its claim."""
    url = redis.url()
    sume = connect(ledger=url, tags={"tenant": "acme"})
    for take in range(3):
        video(sume, business_id="a", take=take).wait()
    before = len(str(records(url)))
    with redis_settings(url, maxmemory=1) as server:
        assert len(connect(ledger=url).ledger.prune(timedelta(0))) == 3
        entries = [server.zrange(key, 0, -1) for key in server.keys("sume:index:*")]
    assert len(str(records(url))) < before / 2 and "/claim/" not in str(entries)
    assert float(sume.ledger.spend("a").settled_usd) == 2.4


@pytest.mark.parametrize("rules", [[], ["-config"]], ids=["with CONFIG", "without CONFIG"])
@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random"])
def test_a_redis_that_may_evict_a_claim_is_refused(fake, connect, redis, doctor, policy, rules):
    """Nothing is sent or stored. The same client works once the policy spares our keys."""
    url = redis.url()
    sume = connect(ledger=redis_user(url, *rules))
    with redis_settings(url, maxmemory="1gb", maxmemory_policy=policy) as server:
        with pytest.raises(LedgerError, match=f"{policy}.*noeviction") as caught:
            teaser(sume)
        assert (caught.value.retryable, fake.requests, server.keys()) == (False, [], [])
        assert doctor(url).startswith("failed")
        server.config_set("maxmemory-policy", "volatile-lru")
        assert teaser(sume).id == fake.charges[0].id


def test_a_redis_that_hides_its_eviction_policy_is_refused(fake, connect, redis):
    """The error names the rule to add."""
    with pytest.raises(LedgerError, match=r"add \+info"):
        teaser(connect(ledger=redis_user(redis.url(), "-@dangerous")))
    teaser(connect(ledger=redis_user(redis.url(), "-@dangerous", "+info")))
    assert len(fake.submits) == 1


def test_the_acl_in_the_manual_is_enough(fake, redis):
    """For the upgrade, a purchase, a listing and `prune`."""
    url = redis.url()
    restore(url)
    rules = "resetkeys ~sume:* -@all +@read +@write +@connection +select +eval +time +info"
    with fake.client(ledger=redis_user(url, *rules.split()), **WHOSE) as sume:
        job_id = video(sume, business_id="a").wait().id
        assert job_id in [claim.job_id for claim in sume.ledger.prune(timedelta(0))]


def test_a_redis_database_that_does_not_exist_is_named_as_the_cause(fake, redis):
    """The server says so while the client connects."""
    with pytest.raises(LedgerError, match="DB index is out of range"):
        teaser(fake.client(ledger=f"redis://127.0.0.1:{redis.port}/9999"))


def test_a_redis_cluster_is_refused(fake, connect, redis):
    """Even one of a single node, which would take our commands until it grew."""
    if run_redis(redis.url(), "INFO")["redis_version"].startswith("6"):
        pytest.skip("Redis 6 cannot be given a free port for its cluster bus")
    with Redis(f"--cluster-enabled yes --cluster-port {free_port()}") as node:
        url = f"redis://127.0.0.1:{node.port}"
        run_redis(url, "CLUSTER ADDSLOTS", *range(16384))
        with pytest.raises(LedgerError, match="cluster") as caught:
            teaser(connect(ledger=url))
    assert (caught.value.retryable, fake.requests) == (False, [])


@pytest.mark.parametrize(
    "rules",
    [
        *([f"-{name}"] for name in ("eval", "get", "time", "hmget")),
        *([f"-{name}"] for name in ("hincrby", "set", "del", "zadd", "zrem")),
        ["resetkeys", "~sume:[^i]*"],
        ["resetkeys", "~sume:[^t]*"],
    ],
    ids=" ".join,
)
def test_an_acl_that_forbids_part_of_a_commit_stops_all_of_it(fake, connect, redis, rules):
    """Nothing is sent, and nothing is written."""
    url = redis.url()
    teaser(connect(ledger=url), business_id="a")

    def contents():
        return {key: server.dump(key) for key in server.scan_iter()}

    with redis_py.Redis.from_url(url) as server:
        before = contents()
        with pytest.raises(LedgerError) as caught:
            teaser(connect(ledger=redis_user(url, *rules), budget_usd=9), business_id="a", take=1)
        assert (contents(), len(fake.submits), caught.value.retryable) == (before, 1, False)


@pytest.mark.parametrize("scheme", ["rediss", "redis+ssl", "Redis+TLS"])
def test_a_tls_scheme_sends_no_plain_text(fake, scheme):
    """The first bytes are a TLS handshake."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as threads:
        url = f"{scheme}://me:hunter2@127.0.0.1:{server.getsockname()[1]}"
        call = threads.submit(teaser, fake.client(ledger=url))
        server.settimeout(20)
        with server.accept()[0] as connection:
            server.close()
            assert connection.recv(2) == b"\x16\x03"
    assert isinstance(call.exception(), LedgerError)


def test_a_redis_socket_leads_to_the_same_ledger_as_tcp(fake, redis):
    """There are two ways to write its URL."""
    url = redis.url()
    for scheme in "unix", "redis+unix":
        socket_url = f"{scheme}://{redis.folder}/redis.sock?db={url.rpartition('/')[2]}"
        for ledger in url, socket_url:
            with fake.client(ledger=ledger) as sume:
                teaser(sume)
    assert len(fake.submits) == 1


@pytest.mark.parametrize(
    "url",
    ["redis+sentinel://a", "postgresql+ssl://a", "sqlite+pysqlcipher:///a", "unix://redis.sock"],
)
def test_a_scheme_that_would_not_be_honoured_is_refused(fake, url):
    """It is not quietly read as a plain one."""
    with pytest.raises(InputError, match="unix:///"):
        fake.client(ledger=url)


def test_an_unwritable_default_ledger_names_the_variable(fake, monkeypatch, tmp_path):
    """This is the usual first error in a serverless function."""
    (tmp_path / "file").touch()
    monkeypatch.delenv("SUME_LEDGER_URL")
    monkeypatch.setattr("platformdirs.user_state_dir", lambda *_, **__: f"{tmp_path}/file/state")
    with pytest.raises(LedgerError, match="SUME_LEDGER_URL"):
        teaser(fake.client(ledger=None))


def test_a_relative_path_is_fixed_when_the_client_is_made(fake, monkeypatch, tmp_path):
    """A later change of directory does not open a second ledger."""
    monkeypatch.chdir(tmp_path)
    with fake.client(ledger="sqlite:///state/ledger.db") as sume:
        (tmp_path / "other").mkdir()
        monkeypatch.chdir("other")
        teaser(sume)
    assert list(tmp_path.rglob("*.db")) == [tmp_path / "state" / "ledger.db"]


def test_a_first_async_call_reads_no_disk_on_the_event_loop(fake, socket_options, postgres):
    """In a new process, PostgreSQL's driver and a budget's time zone must both be loaded."""
    program = """
import asyncio, sys
from blockbuster import blockbuster_ctx
from sume_client import AsyncSume, Budget, InputError

async def main(**options):
    async with AsyncSume(budgets=[Budget("a", 5, "day", "Asia/Seoul")], **options) as sume:
        call = {"instruction": "A teaser", "generation_spend_cap_usd": 2}
        await sume.agent.completions.create(**call)
        try:
            wrong = sume.with_options(budgets=[Budget("b", 5, "day", "Mars/Olympus")])
            await wrong.agent.completions.create(**call, take=1)
        except InputError as error:
            print(error)

with blockbuster_ctx() as blockbuster:
    blockbuster.functions["threading.Lock.acquire"].deactivate()
    asyncio.run(main(api_key=sys.argv[1], base_url=sys.argv[2], ledger=sys.argv[3]))
"""
    settings = fake.api_key, socket_options["base_url"], postgres.url()
    printed = subprocess.check_output([sys.executable, "-c", program, *settings], text=True)
    assert "IANA" in printed and len(fake.submits) == 1
