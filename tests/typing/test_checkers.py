"""What mypy and pyright say about a user's program, from a folder outside the project."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sume_client

pytestmark = pytest.mark.slow

PROGRAMS = ("right.py", "wrong.py")
SEARCH_PATH = str(Path(sume_client.__file__).parents[1])


def run(folder, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-m", *arguments, *PROGRAMS],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 1 and done.stdout, done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    options = ("--strict", "--output=json", "--follow-imports=silent")
    output = run(folder, "mypy", *options, MYPYPATH=SEARCH_PATH)
    found = [json.loads(line) for line in output.splitlines()]
    return [(e["file"], e["line"], e["message"]) for e in found if e["severity"] == "error"]


def pyright(folder):
    settings = {"extraPaths": [SEARCH_PATH], "typeCheckingMode": "strict"}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    options = ("--outputjson", "--pythonpath", sys.executable)
    # The variable stops pyright's wrapper from asking PyPI for a newer version.
    output = run(folder, "pyright", *options, PYRIGHT_PYTHON_IGNORE_WARNINGS="1")
    return [
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"])
        for each in json.loads(output)["generalDiagnostics"]
    ]


@pytest.fixture(scope="module", params=[mypy, pyright])
def errors(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    for name in PROGRAMS:
        shutil.copy(Path(__file__).with_name(name), folder)
    return request.param(folder)


def test_a_right_program_passes(errors):
    """Calls, replies and the lazily loaded names all have their real types."""
    assert [error for error in errors if error[0] != "wrong.py"] == []


def test_each_mistake_fails(errors):
    """Leaving out the cap, or misspelling a field, is caught on its own line."""
    lines = Path(__file__).with_name("wrong.py").read_text(encoding="utf-8").splitlines()
    marks = {
        n: line.split("# fails: ")[1] for n, line in enumerate(lines, 1) if "# fails: " in line
    }
    said = {}
    for name, line, message in errors:
        if name == "wrong.py":
            said[line] = said.get(line, "") + message
    assert said.keys() == marks.keys()
    assert {line: said[line] for line, word in marks.items() if word not in said[line]} == {}
