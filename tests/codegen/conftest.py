import pytest

from tests.codegen.projects import NOWHERE, Project


@pytest.fixture(autouse=True)
def _away_from_the_live_document(monkeypatch):
    monkeypatch.setenv("SUME_OPENAPI_URL", NOWHERE)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
