"""The README and the pages under docs/ are true as far as a test can tell."""

import re

import pytest

from sume_client.overrides.demo.model import ScriptedModel
from tests.support.environments import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_every_example_runs(page, fake, monkeypatch, tmp_path, sqlite_ledger):
    """Top to bottom, against the fake. Only the README's purchases are counted here."""
    monkeypatch.chdir(tmp_path)
    with fake.serve() as url:
        monkeypatch.setenv("SUME_API_KEY", fake.api_key)
        monkeypatch.setenv("SUME_API_BASE_URL", url)
        monkeypatch.setenv("SUME_LEDGER_URL", sqlite_ledger)
        for _ in range(2 if page.name == "README.md" else 1):
            names = {"model": ScriptedModel(), "__name__": "example"}
            for example in examples(page):
                exec(compile(example, page.name, "exec"), names)
    assert page.name != "README.md" or len(fake.charges) == 2


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    """To a file of the project's, and to a heading in it."""
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page_and_ci_runs_its_command():
    """So neither can drift."""
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert re.search(r"(?m)^.* -s tests$", readme)[0] in (ROOT / ".ci/run").read_text()
