import pickle
import stat
import subprocess
import sys
from datetime import timedelta

import httpx
import pytest

from sume_client import InputError, Sume
from tests.support.orders import teaser


@pytest.mark.parametrize(
    "typed",
    [
        "https://api.example.test",
        " HTTPS://API.Example.test:443/V1/\r\n",
        "\ufeffhttps://api.example.test/",
    ],
)
def test_a_base_url_as_typed(connect, typed):
    """Spelling does not split one service's records in two."""
    assert connect(base_url=typed).base_url == "https://api.example.test"


@pytest.mark.parametrize(
    "url",
    [
        "http://api.example.test",
        "api.example.test",
        "https://me:pw@x.test",
        "https://x.test?a",
        "https://a b.test",
        "",
    ],
)
def test_an_unsafe_base_url_is_refused(connect, url):
    """The key is never sent in the clear, and the message quotes no password."""
    with pytest.raises(InputError, match=r"base.(URL|url)") as caught:
        connect(base_url=url)
    assert "pw" not in str(caught.value)


def test_settings_come_from_the_environment(fake, monkeypatch, sqlite_ledger):
    """A BOM and a line ending around a value do no harm."""
    monkeypatch.setenv("SUME_API_KEY", f"\ufeff{fake.api_key}\r\n")
    monkeypatch.setenv("SUME_API_BASE_URL", f"{fake.base_url}/v1")
    monkeypatch.setenv("SUME_LEDGER_URL", sqlite_ledger.replace("sqlite", " SQLite", 1))
    with Sume(transport=fake.transport) as sume:
        receipt = teaser(sume)
    with fake.client(ledger=sqlite_ledger) as clean:
        assert [claim.job_id for claim in clean.ledger.claims()] == [receipt.id]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"api_key": None}, "SUME_API_KEY"),
        ({"api_key": "Bearer sume_live_x"}, "without 'Bearer'"),
        ({"api_key": '"sume_live_x"'}, "quote"),
        ({"timeout": None}, "timeout"),
        ({"timeout": 0}, "timeout"),
        ({"max_retries": -1}, "max_retries"),
        ({"budget_usd": float("nan")}, "budget"),
        ({"key_retention": timedelta(hours=-1)}, "key_retention"),
        ({"namespace": " "}, "namespace"),
        ({"transport": httpx.URL()}, "transport"),
        ({"ledger": "ledger.db"}, "sqlite:///ledger.db"),
        ({"ledger": "sqlite://ledger.db"}, "sqlite:///relative"),
        ({"ledger": "sqlite:///:memory:"}, "memory://"),
    ],
)
def test_a_bad_setting_names_itself(connect, options, remedy):
    """It is refused when the client is made."""
    with pytest.raises(InputError, match=remedy):
        connect(**options)


@pytest.mark.skipif(sys.platform != "linux", reason="moves the state directory by XDG_STATE_HOME")
def test_the_default_ledger_is_private(fake, monkeypatch, tmp_path):
    """It is made on first use, in the state directory, for this user alone."""
    monkeypatch.delenv("SUME_LEDGER_URL")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with fake.client(ledger=None) as sume:
        assert list(tmp_path.iterdir()) == []
        teaser(sume)
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes.pop("sume-typed-client") == 0o700
    assert "ledger.db" in modes and set(modes.values()) == {0o600}


def test_a_client_keeps_its_key_to_itself(fake):
    """Neither its repr nor a pickle gives it away."""
    sume = fake.client()
    assert fake.base_url in repr(sume) and fake.api_key not in repr(sume)
    for holder in (sume, teaser(sume)):
        with pytest.raises(InputError, match="pickled"):
            pickle.dumps(holder)


def test_a_first_submit_loads_nothing_for_waiting_or_listing(fake, socket_options):
    script = f"""
import sys
sys.path[:] = {sys.path!r}
from sume_client import Sume
sume = Sume(api_key={fake.api_key!r}, base_url={socket_options["base_url"]!r})
sume.agent.completions.create(instruction="A", generation_spend_cap_usd=1)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name.removeprefix("sume_client.overrides.") for name in loaded}
    assert "jobs.receipt" in ours
    assert not ours & {"jobs.polling", "jobs.result", "transport.sources", "client.routing"}


def test_a_plain_call_imports_little(fake, socket_options):
    """No pydantic, LangGraph, command line, driver or models."""
    script = f"""
import sys
sys.path[:] = {sys.path!r}
from sume_client import Sume
sume = Sume(api_key={fake.api_key!r}, base_url={socket_options["base_url"]!r})
sume.agent.completions.create(instruction="A", generation_spend_cap_usd=1).wait()
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"pydantic", "langgraph", "langchain_core", "psycopg", "redis", "sume_client.models"}
    assert loaded & {*heavy, "sume_client.overrides.cli"} == set()
    assert len(fake.charges) == 1
