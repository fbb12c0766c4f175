import json
import shlex
from datetime import timedelta
from typing import NamedTuple

import pytest

from sume_client import OutcomeUnknownError, Sume
from sume_client.overrides.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def ledger(sqlite_ledger):
    return sqlite_ledger


@pytest.fixture
def base_url(fake, ledger, monkeypatch):
    """The fake on loopback, and an environment that names it, its key and `ledger`."""
    with fake.serve() as url:
        monkeypatch.setenv("SUME_API_BASE_URL", url)
        monkeypatch.setenv("SUME_API_KEY", fake.api_key)
        monkeypatch.setenv("SUME_LEDGER_URL", ledger)
        yield url


@pytest.fixture
def cli(base_url, capsys):
    """Runs a command line, split as a shell would, with any further words as they are."""

    def cli(line, *words):
        status = main([*shlex.split(line), *words])
        return Ran(status, *capsys.readouterr())

    return cli


@pytest.fixture
def buy(base_url):
    """Buys a $0.05 image, or with `run=True` a $2 run, as the operator's program would."""

    def buy(prompt="A cup", *, run=False, client=None, wait=False, **terms):
        terms["generation_spend_cap_usd"] = 2
        with Sume(max_retries=0, key_retention=timedelta(0), **client or {}) as sume:
            if run:
                receipt = sume.agent.completions.create(instruction=prompt, **terms)
            else:
                receipt = sume.image_router.generate(model="gpt-image-2", prompt=prompt, **terms)
            if wait:
                receipt.wait()
        return receipt

    return buy


@pytest.fixture
def lose(fake, buy):
    """Leaves an open claim, which bought something or not, and returns the error."""

    def lose(*args, bought=True, **options):
        fake.faults.drop(when="after" if bought else "before")
        with pytest.raises(OutcomeUnknownError) as caught:
            buy(*args, **options)
        return caught.value

    return lose
