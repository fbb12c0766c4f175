"""The examples in the README and the docs pass pyright."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import ROOT

pytestmark = pytest.mark.slow

#: What the pages assume that the reader has already.
GIVEN = (
    "import typing as _t; from langchain_core.language_models import BaseChatModel as _Model; "
    "model = _t.cast(_Model, ...)"
)
WRONG_PAGE = "# Title\n\n```python\nfrom sume_client import Sume\nSume().jobs.gte('a')\n```\n"


def as_program(text):
    """Keep only the examples, each on the lines that it has in the page."""
    lines = [GIVEN, *[""] * text.count("\n")]
    for example in re.finditer(r"(?ms)^```python\n(.*?)^```$", text):
        start, code = text.count("\n", 0, example.start(1)), example[1].split("\n")
        lines[start : start + len(code)] = code
    return "\n".join(lines)


PAGES = {
    path.name: text
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in (text := path.read_text(encoding="utf-8"))
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """What pyright says about each page, from one run over them all."""
    folder = tmp_path_factory.mktemp("examples")
    # The prefix keeps a page such as langgraph.md from hiding the package of that name.
    names = {f"page_{number}.py": name for number, name in enumerate([*PAGES, "wrong"])}
    for file, name in names.items():
        (folder / file).write_text(as_program(PAGES.get(name, WRONG_PAGE)), encoding="utf-8")
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    done = subprocess.run(
        [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable],
        cwd=folder,
        # The variable stops pyright's wrapper from asking PyPI for a newer version.
        env={**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.stdout, done.stderr
    found = {name: [] for name in names.values()}
    for each in json.loads(done.stdout)["generalDiagnostics"]:
        if each["severity"] == "error":
            line = each["range"]["start"]["line"] + 1
            found[names[Path(each["file"]).name]].append(f"line {line}: {each['message']}")
    return found


def test_every_example_passes_pyright(errors):
    """Each page is one program, read top to bottom. A planted mistake shows that pyright ran."""
    (planted,) = errors.pop("wrong")
    assert planted.startswith("line 5: ") and "gte" in planted
    found = [f"{page} {error}" for page, each in errors.items() for error in each]
    assert not found, "\n".join(found)
