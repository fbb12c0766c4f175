import pytest

from codegen import staging
from codegen.emit.sync import derive
from tests.codegen.projects import NOWHERE, ROOT, Project


@pytest.fixture(autouse=True)
def _away_from_the_live_document(monkeypatch):
    monkeypatch.setenv("SUME_OPENAPI_URL", NOWHERE)


@pytest.fixture(scope="session")
def staged_overrides(tmp_path_factory):
    """The hand-written code as the reference reads it, with the sync client in it."""
    overrides = staging.copy_sources(ROOT, tmp_path_factory.mktemp("staged"))
    derive(overrides)
    return overrides


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
