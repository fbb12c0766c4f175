import csv
import io
import json
import re
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest

from sume_client import BudgetExceededError, OutcomeUnknownError, Sume
from tests.ledger.raw import run_redis, run_sql


def printed_commands(error):
    return re.findall(r"`sume-client (.*?)`", str(error))


def states(cli):
    return [claim["state"] for claim in cli("ledger list --json").json["claims"]]


def test_a_claim_is_shown_as_json_with_stable_names(cli, buy, base_url):
    """A claim has these fields and no others, with money as text and times in UTC."""
    began, receipt = time.time(), buy(business_id="order-1", wait=True)
    [claim] = cli("ledger list --json").json["claims"]
    assert cli("ledger show --json", receipt.id).json == {"claim": claim}
    created_at = datetime.fromisoformat(claim.pop("created_at"))
    assert created_at.tzinfo == UTC and int(began) <= created_at.timestamp() <= time.time()
    assert claim == {
        "key": receipt.idempotency_key,
        "sent_key": receipt.idempotency_key,
        "state": "accepted",
        "route": "POST /v1/image-router/generate",
        "business_id": "order-1",
        "take": "0",
        "open_since": None,
        "job_id": receipt.id,
        "job_status": "completed",
        "status_url": f"{base_url}/v1/jobs/{receipt.id}/status",
        "reserved_usd": "0.00",
        "cost_usd": "0.05",
    }


def test_the_list_is_a_table(cli, buy, lose):
    """Columns line up, and keys are whole so that they can be copied."""
    keys = [buy(wait=True).idempotency_key, lose(run=True, business_id="order-1").idempotency_key]
    heading, *rows = cli("ledger list").out.splitlines()
    assert [row[heading.index("KEY") :] for row in rows] == keys
    assert rows[1].split()[1:5] == ["open", "order-1", "-", "$2.00"]


def test_the_list_is_filtered(cli, buy, lose):
    """The state and the business id narrow the list, however they are typed."""
    buy(business_id="a")
    wanted = lose("A mug", business_id="a").idempotency_key
    lose(business_id="b")
    found = cli("ledger list --json --state ' OPEN ' --business-id ' a'").json["claims"]
    assert [claim["key"] for claim in found] == [wanted]


def test_an_empty_answer_says_where_it_looked(cli, buy, ledger, base_url):
    """Records under another namespace are the usual cause, so the scope is named."""
    buy()
    listed, shown = cli("ledger list --namespace shop"), cli("ledger show x --namespace shop")
    assert (listed.status, shown.status) == (0, 2)
    for message in listed.out, shown.err, cli("ledger spend a --namespace shop").out:
        assert ledger in message and base_url in message and "'shop'" in message


@pytest.mark.parametrize("key", [None, "-dash", "it's my key", "--json"])
def test_the_printed_command_adopts_a_job(cli, fake, buy, lose, key):
    """What the error says to run makes the same call return the job, with no new submit."""
    adopt, _ = printed_commands(lose(idempotency_key=key))
    [charge] = fake.charges
    ran = cli(adopt.replace("JOB_ID", charge.id))
    assert ran.status == 0 and ran.out.startswith("Recorded that")
    assert buy(idempotency_key=key).id == charge.id
    assert len(fake.submits) == 1


@pytest.mark.parametrize("business_id", ["order-1", "-7"])
def test_the_printed_command_frees_a_claim(cli, fake, buy, lose, business_id):
    """After `--nothing-bought` the budget is free and the call is sent."""
    lose(bought=False, business_id=business_id)
    with pytest.raises(OutcomeUnknownError) as caught:
        buy(business_id=business_id)
    assert cli(printed_commands(caught.value)[1]).status == 0
    assert cli("ledger spend --json --", business_id).json["spends"][0]["total_usd"] == "0.00"
    assert [buy(business_id=business_id).id] == [charge.id for charge in fake.charges]


def test_show_says_how_to_resolve(cli, lose):
    """An open claim is shown with commands that work."""
    key = lose(bought=False).idempotency_key
    assert cli(printed_commands(cli("ledger show", f" {key}\n").out)[1]).status == 0
    assert states(cli) == ["refused"]


def test_a_run_is_adopted_with_its_status_url(cli, fake, buy, lose, base_url):
    """The job routes do not know a run, so its URL is recorded, and it can then be waited for."""
    key = lose(run=True).idempotency_key
    run_id = fake.charges[0].id
    unknown = cli("ledger resolve", key, "--job", run_id)
    assert unknown.status == 2 and "--status-url" in unknown.err
    url = f"{base_url}/v1/agent/runs/{run_id}"
    assert cli("ledger resolve", key, "--job", run_id, "--status-url", url).status == 0
    assert buy(run=True, wait=True).id == run_id
    assert cli("ledger show --json", key).json["claim"]["cost_usd"] == "2.00"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("KEY", "--job --nothing-bought is required"),
        ("KEY --job OTHER --nothing-bought", "not allowed with"),
        ("KEY --nothing-bought --status-url https://x.test", "goes with --job"),
        ("KEY --key=KEY --nothing-bought", "Name one claim"),
        ("--nothing-bought", "Name one claim"),
        ("KEY --job OTHER", "another key"),
        ("KEY --job ''", "job_id must be"),
        ("OTHER --nothing-bought", "already accepted"),
        ("nonsense --nothing-bought", "no claim"),
    ],
)
def test_a_doubtful_resolve_changes_nothing(cli, buy, lose, line, cause):
    """It is refused with its cause."""
    other, key = buy("A mug").id, lose().idempotency_key
    ran = cli("ledger resolve " + line.replace("KEY", key).replace("OTHER", other))
    assert ran.status == 2 and cause in ran.err
    assert states(cli) == ["accepted", "open"]


def test_spend_shows_the_totals_of_each_business_id(cli, buy):
    """What is settled and what is reserved are apart, for one business id or for all."""
    buy(business_id="a", wait=True)
    buy(business_id="a", run=True)
    buy(business_id="b")
    cli("ledger budget a 10")
    assert cli("ledger spend a --json").json["spends"] == [
        {
            "business_id": "a",
            "budget_usd": "10.00",
            "settled_usd": "0.05",
            "reserved_usd": "2.00",
            "total_usd": "2.05",
            "remaining_usd": "7.95",
        }
    ]
    assert [line.split() for line in cli("ledger spend").out.splitlines()[1:]] == [
        ["a", "$10.00", "$0.05", "$2.00", "$2.05", "$7.95"],
        ["b", "-", "$0.00", "$0.05", "$0.05", "-"],
    ]


def test_a_budget_binds_until_it_is_cleared(cli, buy, fake):
    """The program obeys what the command set."""
    assert cli("ledger budget order-1 1.99 --create").status == 0
    with pytest.raises(BudgetExceededError):
        buy(run=True, business_id="order-1")
    assert cli("ledger budget order-1").status == 2
    assert cli("ledger budget order-1 None --json").json["spend"]["budget_usd"] is None
    buy(run=True, business_id="order-1")
    assert len(fake.charges) == 1


@pytest.mark.parametrize(
    ("typed", "read"),
    [("0", "0.00"), (" $2.5 ", "2.50"), ("20 USD", "20.00"), (".125", "0.125")],
)
def test_dollars_as_people_type_them(cli, typed, read):
    """A dollar sign, a currency and stray spaces are understood."""
    assert cli("ledger budget a --create --json", typed).json["spend"]["budget_usd"] == read


@pytest.mark.parametrize("typed", ["1,000", "2,50", "-1", "nan", "1e3", "", "€5", "9" * 20])
def test_a_doubtful_amount_is_refused(cli, typed):
    """The message shows what is wanted."""
    ran = cli("ledger budget a --create", typed)
    assert ran.status == 2 and "such as 2.50" in ran.err


def test_prune_keeps_open_claims_uploads_and_spend(cli, fake, buy, lose):
    """Only closed claims go, and the output warns that they can be bought again."""
    receipt = buy(business_id="a", wait=True)
    lose("A mug")
    with Sume() as sume:
        url = sume.upload(b"a cup", content_type="image/png")
        rehearsal = cli("ledger prune --older-than 0s --dry-run")
        assert receipt.id in rehearsal.out and "Would prune 1 claim." in rehearsal.out
        assert states(cli) == ["accepted", "open"]
        ran = cli("ledger prune --older-than 0s")
        assert "Pruned 1 claim." in ran.out and "can be bought again" in ran.out
        assert states(cli) == ["open"]
        assert sume.upload(b"a cup", content_type="image/png") == url
    assert cli("ledger spend a --json").json["spends"][0]["total_usd"] == "0.05"


@pytest.mark.parametrize("typed", ["30d", "30D", " 30 days ", "720h", "4.3 Weeks", "43200min"])
def test_an_age_as_people_type_it(cli, buy, monkeypatch, typed):
    """Each of these takes a claim of 31 days and leaves one of 29."""
    now, keys = time.time(), []
    for days in 31, 29:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda days=days: now - days * 86_400)
            keys.append(buy(take=days).wait().idempotency_key)
    pruned = cli("ledger prune --json --older-than", typed).json
    assert ([claim["key"] for claim in pruned["claims"]], pruned["dry_run"]) == (keys[:1], False)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("30", "needs one of the units"),
        ("1 month", "needs one of the units"),
        ("6M", "minutes or months"),
        ("-1d", "not a length of time"),
        ("1d12h", "not a length of time"),
        ("9" * 400 + "d", "too long"),
    ],
)
def test_a_doubtful_age_prunes_nothing(cli, buy, typed, cause):
    """It is refused with its cause."""
    buy()
    ran = cli("ledger prune", f"--older-than={typed}")
    assert ran.status == 2 and cause in ran.err
    assert states(cli) == ["accepted"]


def test_reconcile_counts_what_it_adopted_and_settled(cli, fake, buy, lose):
    """It adopts what is listed and settles what has ended, for free, and names the rest."""
    ended, found = buy("ended").idempotency_key, lose("found").idempotency_key
    never_sent = lose("never sent", bought=False).idempotency_key
    fake.hold()
    running = buy("running").idempotency_key
    assert cli("ledger reconcile --older-than 0s --json").json == {
        "adopted": [found],
        "settled": [ended, found],
        "unsettled": [running],
        "open": [never_sent],
    }
    assert re.findall(r"(?m)^(\d) +(\w+)", cli("ledger reconcile").out) == [
        ("0", "adopted"),
        ("0", "settled"),
        ("1", "unsettled"),
        ("1", "open"),
    ]
    assert len(fake.submits) == 4


def test_reconcile_does_not_hide_a_bad_key(cli, fake, lose):
    """It fails, where it might have said that there was nothing to find."""
    lose()
    fake.revoke_key(fake.api_key)
    ran = cli("ledger reconcile --json")
    assert (ran.status, ran.json["error"]["type"]) == (1, "AuthenticationError")


def test_a_namespace_stands_in_for_the_key(cli, fake, lose, monkeypatch):
    """Commands that send nothing work with no key, and the others ask for it."""
    key = lose(client={"namespace": "shop"}, business_id="a").idempotency_key
    monkeypatch.delenv("SUME_API_KEY")
    requests = len(fake.requests)
    assert "--namespace" in cli("ledger list").err
    for line in "reconcile", f"resolve {key} --job job_1":
        ran = cli(f"--namespace shop ledger {line}")
        assert ran.status == 2 and "SUME_API_KEY is not set" in ran.err
    for line in "list", f"show {key}", f"resolve {key} --nothing-bought", "prune --older-than 0s":
        assert key in cli(f"--namespace shop ledger {line} --json").out
    assert cli("ledger --namespace shop budget a 3").status == 0
    assert "$3.00" in cli("ledger spend --namespace shop").out
    assert len(fake.requests) == requests


@pytest.mark.parametrize(
    "line",
    [
        "list",
        "show k",
        "spend",
        "reconcile",
        "budget a 1",
        "prune --older-than 1d",
        "resolve k --nothing-bought",
    ],
)
def test_a_mistyped_path_creates_nothing(cli, tmp_path, line):
    """An empty ledger would claim that nothing was bought."""
    ran = cli(f"ledger {line} --ledger", f"sqlite:///{tmp_path}/typo/ledger.db")
    assert ran.status == 2 and "There is no ledger at" in ran.err
    assert list(tmp_path.iterdir()) == []


def test_another_database_is_left_alone(cli, tmp_path):
    """A checkpointer's file is not turned into an empty ledger."""
    path = tmp_path / "checkpoints.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE checkpoints (id)")
    before = path.read_bytes()
    assert "There is no ledger at" in cli("ledger list --ledger", f"sqlite:///{path}").err
    assert path.read_bytes() == before


def test_a_memory_ledger_is_refused(cli):
    """Another process's memory cannot be read, and an empty list would mislead."""
    ran = cli("ledger list --ledger memory://")
    assert ran.status == 2 and "its own process" in ran.err


def test_the_ledger_option_reaches_every_durable_store(cli, lose, durable_ledger):
    """`--ledger` overrides the variable, and reaches each kind of store."""
    key = lose(bought=False, client={"ledger": durable_ledger}).idempotency_key
    assert key in cli("ledger list --state open --ledger", durable_ledger).out
    ran = cli("ledger resolve --nothing-bought --json", key, "--ledger", durable_ledger)
    assert ran.json["claim"]["state"] == "refused"


def test_tags_and_dates_filter_the_list(cli, buy, monkeypatch):
    """JSON lines have each claim's model and tags."""
    for day, tenant in (1, "acme"), (2, "acme"), (2, "bolt"), (3, "acme"):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", datetime(2025, 11, day, tzinfo=UTC).timestamp)
            buy(f"{tenant} {day}", client={"tags": {"tenant": tenant, "team": "a=b"}})
    filters = (
        "--tag 'tenant = acme' --tag team=a=b --since 2025-11-02 --until 2025-11-03t09:00+09:00"
    )
    [claim] = map(json.loads, cli(f"ledger list --format JSONL {filters}").out.splitlines())
    assert (claim["created_at"], claim["model"]) == ("2025-11-02T00:00:00Z", "gpt-image-2")
    assert claim["tags"] == {"tenant": "acme", "team": "a=b"}
    assert "'tenant': 'acme'" in cli("ledger show", claim["key"]).out


@pytest.mark.parametrize("text", ['=HYPERLINK("a","b")', "+1", "-1", "@a", "\uff1d1"])
def test_csv_holds_no_formula(cli, buy, text):
    """Money stays a number, and the tags can be read back whole."""
    buy(business_id=text, take=text, client={"tags": {text: text}}, wait=True)
    [row] = csv.DictReader(io.StringIO(cli("ledger list --format csv").out))
    assert (row["business_id"], row["take"], row["cost_usd"]) == (f"'{text}", f"'{text}", "0.05")
    assert json.loads(row["tags"]) == {text: text}
    assert not any(cell.startswith(text[0]) for cell in row.values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tag acme", "NAME=VALUE"),
        ("--tag a=1 --tag a=2", "each --tag once"),
        ("--since 11/01/2025", "such as 2026-11-01"),
        ("--format csv --json", "either"),
    ],
)
def test_a_bad_filter_is_refused(cli, buy, options, cause):
    """The message names the cause."""
    buy()
    ran = cli(f"ledger list {options}")
    assert ran.status == 2 and cause in ran.out + ran.err


@pytest.mark.parametrize("line", ["list", "list --state open", "prune --older-than 0s", "spend"])
def test_streamed_json_is_laid_out_as_one_object(cli, buy, line):
    """It is the text that `json.dumps` gives, with an empty list too."""
    buy(business_id="a")
    buy(business_id="b")
    ran = cli(f"ledger {line} --json")
    assert ran.out == json.dumps(ran.json, indent=2) + "\n"


def test_reconcile_says_what_it_could_not_reach(cli, fake, buy):
    """The claim is named, and so is the error."""
    key = buy().idempotency_key
    fake.faults.error("unauthorized", on="poll", rate=1)
    assert cli("ledger reconcile --json").json["unreachable"] == [key]
    assert re.search(r"1 +unreachable.*\n.*401", cli("ledger reconcile").out)


def test_commands_create_nothing_on_an_empty_server(cli, postgres, redis):
    """`doctor` still proves that it could write there."""
    postgres_url, redis_url = postgres.url(), redis.url()
    for url in postgres_url, redis_url:
        for line in "list", "spend a", "prune --older-than 1d", "reconcile":
            assert cli(f"ledger {line} --ledger", url).status == 0
        assert ". There is no ledger there yet" in cli("doctor --ledger", url).out
    tables = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema()"
    assert run_sql(postgres_url, tables) == run_redis(redis_url, "KEYS", "*") == []
