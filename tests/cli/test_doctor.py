import pytest

from sume_client import _snapshot
from tests.ledger.raw import redis_settings, redis_user
from tests.support.servers import free_port


def statuses(ran):
    """Of every check but the snapshot's, which a regeneration changes."""
    return {c["name"]: c["status"] for c in ran.json["checks"] if c["name"] != "snapshot"}


def not_ok(ran):
    return {name: status for name, status in statuses(ran).items() if status != "ok"}


def test_a_sound_set_up_passes(cli, fake, buy, durable_ledger):
    """Every check passes on each durable store, and only free reads are sent."""
    buy(client={"ledger": durable_ledger})
    before = len(fake.requests)
    ran = cli("doctor --json --ledger", durable_ledger)
    names = ["base_url", "api_key", "access", "ledger", "durability", "open_claims"]
    assert (ran.status, ran.json["ok"], statuses(ran)) == (0, True, dict.fromkeys(names, "ok"))
    assert [
        (request.method, request.path, request.query) for request in fake.requests[before:]
    ] == [
        ("GET", "/v1/health", {}),
        ("GET", "/v1/jobs", {"limit": "1"}),
    ]


def test_it_names_the_snapshot(cli):
    """The document's digest is given, and a reconstruction is a warning."""
    report = cli("doctor --json").json
    assert report["snapshot"]["sha256"] == _snapshot.SHA256
    assert report["checks"][-1]["status"] == ("warning" if _snapshot.RECONSTRUCTION else "ok")
    assert _snapshot.SHA256[:12] in cli("doctor").out


def test_a_dashboard_key_passes(cli, fake, monkeypatch):
    """It may not read the account, and it can still buy."""
    monkeypatch.setenv("SUME_API_KEY", fake.add_key(dashboard=True))
    assert statuses(cli("doctor --json"))["access"] == "ok"


def test_a_refused_key_does_not_stop_the_other_checks(cli, fake, lose):
    """The open claim is still reported, and the key is not shown."""
    lose()
    fake.revoke_key(fake.api_key)
    ran = cli("doctor --json")
    assert (ran.status, not_ok(ran)) == (1, {"access": "failed", "open_claims": "warning"})
    assert fake.api_key not in ran.out


@pytest.mark.parametrize("key", ["", "Bearer sume_live_abc"])
def test_a_missing_or_mangled_key_fails_alone(cli, buy, monkeypatch, key):
    """With a namespace, everything else can be checked."""
    buy()
    monkeypatch.setenv("SUME_API_KEY", key)
    assert not_ok(cli("doctor --json --namespace a")) == {"api_key": "failed", "access": "skipped"}


def test_a_base_url_where_nothing_listens_fails(cli, buy):
    """The key is not blamed."""
    buy()
    ran = cli(f"doctor --json --base-url http://127.0.0.1:{free_port()}")
    assert not_ok(ran) == {"base_url": "failed", "access": "skipped"}


@pytest.mark.parametrize("status", [200, 401, 404])
def test_a_base_url_that_is_some_other_site_fails(cli, fake, status):
    """A web page is not taken for Sume, and the site is not sent the key."""
    fake.faults.html(status, on="any", rate=1)
    assert statuses(cli("doctor --json"))["base_url"] == "failed"
    assert not any(fake.api_key in str(request.headers) for request in fake.requests)


def test_a_health_route_that_wants_a_key_passes(cli, fake):
    """Sume's own refusal shows that it is there."""
    fake.faults.error("unauthorized", on="/v1/health")
    assert statuses(cli("doctor --json"))["base_url"] == "ok"


def test_a_missing_ledger_is_not_created(cli, tmp_path):
    """It is a warning, for a new machine has none."""
    ran = cli("doctor --json")
    assert ran.status == 0
    assert not_ok(ran) == {"ledger": "warning", "durability": "skipped", "open_claims": "skipped"}
    assert list(tmp_path.iterdir()) == []


def test_a_damaged_ledger_fails(cli, tmp_path):
    """It fails, and Sume is checked all the same."""
    (tmp_path / "ledger.db").write_text("not a database\n" * 100)
    ran = cli("doctor --json")
    assert not_ok(ran) == {"ledger": "failed", "durability": "skipped", "open_claims": "skipped"}


def test_a_memory_ledger_is_not_durable(cli):
    """It can be opened, and would forget."""
    assert not_ok(cli("doctor --json --ledger memory://")) == {"durability": "failed"}


@pytest.mark.parametrize(
    ("settings", "rules", "status", "words"),
    [
        ({"appendfsync": "everysec"}, [], "failed", "appendfsync is everysec"),
        ({"no_appendfsync_on_rewrite": "yes"}, [], "warning", "no-appendfsync-on-rewrite is yes"),
        ({"maxmemory_policy": "allkeys-lru"}, [], "warning", "policy is allkeys-lru"),
        ({"maxmemory_policy": "volatile-lru"}, [], "ok", "keep its records"),
        ({}, ["-config"], "warning", "appendfsync could not be checked"),
        ({"appendonly": "no"}, ["-config"], "failed", "appendonly is no"),
    ],
)
def test_a_redis_is_judged_by_what_it_shows(cli, redis, settings, rules, status, words):
    """The setting to change, or to check by hand, is named."""
    url = redis.url()
    with redis_settings(url, **settings):
        ran = cli("doctor --json --ledger", redis_user(url, *rules))
    assert statuses(ran)["durability"] == status and words in ran.out
    assert ran.status == (status == "failed")


def test_the_namespace_can_come_from_the_environment(cli, lose, monkeypatch):
    """Then the open claims are found with no API key."""
    monkeypatch.setenv("SUME_NAMESPACE", "shop")
    lose()
    monkeypatch.delenv("SUME_API_KEY")
    assert statuses(cli("doctor --json"))["open_claims"] == "warning"


def test_a_success_that_is_no_job_list_fails(cli, fake):
    """It does not show that the key was looked at."""
    fake.faults.rewrite(lambda _: {"status": "ok"}, on="/v1/jobs")
    assert statuses(cli("doctor --json"))["access"] == "failed"
