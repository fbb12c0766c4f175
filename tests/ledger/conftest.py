import pytest

from sume_client.overrides.ledger.store import Store
from tests.support.proxy import Proxy


@pytest.fixture(params=["postgres", "redis"])
def proxy(request):
    """A proxy in front of an empty ledger on each kind of server."""
    with Proxy(request.getfixturevalue(request.param).url()) as proxy:
        yield proxy


@pytest.fixture
def set_clock(monkeypatch):
    """Sets the clock of every store, a server's too, to a time in the future."""
    fetch = Store._fetch

    def set_clock(moment):
        monkeypatch.setattr(Store, "_fetch", lambda *args: fetch(*args) * 0 + moment.timestamp())

    return set_clock
