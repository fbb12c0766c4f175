import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.servers import NotInstalled, Postgres, Redis

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
NO_DATA = "the outside test data is not beside this checkout"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Some tests send Ctrl-C. A shell's background job ignores it, and so would each process it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _away_from_real_money(tmp_path_factory):
    """No test, nor any process that it starts, can find Sume, a real key or the user's ledger."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SUME_API_KEY", raising=False)
        patch.setenv("SUME_API_BASE_URL", "http://127.0.0.1:1")
        patch.setenv("SUME_LEDGER_URL", "memory://")
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("LANGSMITH_TRACING", "false")
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With `SUME_NO_SKIPS`, a test is excused only by what no installation can change."""
    report = yield
    if report.skipped and os.environ.get("SUME_NO_SKIPS"):
        reason = str(report.longrepr)
        if not (NO_DATA in reason or "The snapshot is Sume's own" in reason):
            report.outcome, report.longrepr = "failed", f"No test may be skipped here: {reason}"
    return report


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED.exists():
        pytest.skip(NO_DATA)
    return SHARED


def _running(kind):
    try:
        server = kind()
    except NotInstalled as reason:
        pytest.skip(str(reason))
    with server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    yield from _running(Postgres)


@pytest.fixture(scope="session")
def redis():
    yield from _running(Redis)


def _ledger_url(request):
    if request.param == "memory":
        return "memory://"
    if request.param == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/ledger.db"
    return request.getfixturevalue(request.param).url()


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def durable_ledger(request):
    """The URL of an empty ledger that outlives its client."""
    return _ledger_url(request)


@pytest.fixture(params=["memory", "sqlite", "postgres", "redis"])
def any_ledger(request):
    return _ledger_url(request)


@pytest.fixture
def sqlite_ledger(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
def fake():
    from sume_client.testing import FakeSume

    return FakeSume()


@pytest.fixture(params=["sync", "async"])
def flavour(request):
    return request.param


@pytest.fixture
def connect(flavour, fake):
    """Makes clients of the fake: a `Sume`, or an `AsyncSume` whose calls are awaited for you."""
    from tests.support.awaited import Awaited, Loop

    with ExitStack() as stack:
        loop = stack.enter_context(Loop()) if flavour == "async" else None

        def connect(**options):
            client = Awaited(fake.async_client(**options), loop) if loop else fake.client(**options)
            stack.callback(client.close)
            return client

        yield connect


@pytest.fixture
def sume(connect):
    return connect()


@pytest.fixture
def socket_options(fake):
    """Client options that reach the fake over loopback."""
    with fake.serve() as url:
        yield {"base_url": url, "transport": None}
