"""All or nothing, and `--check`."""

import json
import os
import signal
from pathlib import Path

import pytest

from codegen.cli import main
from codegen.errors import CodegenError
from codegen.staging import swap
from tests.codegen.awkward import awkward
from tests.codegen.documents import document, merge, operation
from tests.codegen.projects import Project

SPEC = merge(document({"GET /v1/voices": operation()}))
FILES = {"sume_client/new.py": b"new", "codegen/names.lock": b"new", "docs/new.md": b"new"}


def test_the_committed_client_is_up_to_date(project):
    """It is what the snapshot gives, also when git has checked it out with CRLF."""
    for name in (
        "codegen/snapshot.json",
        "codegen/templates/client.py.jinja",
        "sume_client/_client.py",
    ):
        path = project.root / name
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    project.passes("-m", "codegen", "--offline", "--check")


def test_check_names_what_differs_and_writes_nothing(project, capsys):
    """An edited, a missing and a stray file all fail it, and a plain run fixes them."""
    clean = project.contents()
    touched = [
        "docs/reference.md",
        "sume_client/_routes.py",
        "sume_client/_sync.py",
        "sume_client/models/stray.py",
    ]
    (project.root / touched[0]).unlink()
    for name in touched[1:]:
        (project.root / name).write_text("# by hand\n")
    before = project.contents()
    assert main(["--offline", "--check"], project.tree) == 1
    assert capsys.readouterr().err.split()[-4:] == touched
    assert project.contents() == before
    assert main(["--offline"], project.tree) == 0
    assert project.contents() == clean


def test_check_fails_if_the_async_client_changed_and_the_sync_one_did_not(project, capsys):
    """A run then carries the change over, with its comment."""
    with (project.root / "overrides" / "client" / "aio.py").open("a") as file:
        file.write("\n\nasync def _twice(f: Any) -> None:\n    await f()  # await it once\n")
    assert main(["--offline", "--check"], project.tree) == 1
    assert capsys.readouterr().err.split()[-1] == "sume_client/_sync.py"
    assert main(["--offline"], project.tree) == 0
    derived = (project.root / "sume_client" / "_sync.py").read_text(encoding="utf-8")
    assert derived.endswith("\ndef _twice(f: Any) -> None:\n    f()  # await it once\n")


def test_a_broken_package_is_regenerated(project):
    """The pipeline imports nothing from it, not even for the reference."""
    (project.root / "sume_client" / "__init__.py").write_text("raise SystemExit('broken')")
    project.passes("-m", "codegen", "--offline", PYTHONPATH=str(project.root))
    assert "broken" not in (project.root / "sume_client" / "__init__.py").read_text()


def test_the_report_can_be_saved(project, tmp_path, capsys):
    """If the file cannot be written, the report is printed instead of being lost."""
    assert main(["--offline", "--report", str(tmp_path / "drift.md")], project.tree) == 0
    assert capsys.readouterr().out == ""
    assert main(["--offline", "--report", str(tmp_path / "no" / "drift.md")], project.tree) == 0
    assert capsys.readouterr().out == (tmp_path / "drift.md").read_text(encoding="utf-8") != ""


def test_two_runs_give_identical_bytes(tmp_path):
    """The hash seed and the folder make no difference."""
    (spec := tmp_path / "spec.json").write_text(json.dumps(awkward()))
    results = []
    for seed in ("1", "2"):
        project = Project(tmp_path / seed)
        report = project.passes("-m", "codegen", "--spec", spec, PYTHONHASHSEED=seed)
        results.append((report, project.outputs()))
    assert results[0] == results[1]


def test_a_clone_without_symlinks_regenerates(project):
    """Git leaves a text file where the link would be. It is kept, and staging does not need it."""
    link = project.root / "sume_client" / "overrides"
    link.unlink()
    link.write_text("../overrides")
    project.regenerate(SPEC)
    assert link.read_text() == "../overrides"
    assert (project.root / "sume_client" / "_api" / "voices" / "voices_list.py").exists()


@pytest.mark.parametrize(
    ("name", "addition", "message"),
    [
        ("overrides/runtime/models.py", "raise KeyError('broken')", "does not import.*broken"),
        ("overrides/client/aio.py", "AsyncClient.voices = 1", "`voices` would hide a hand-written"),
    ],
)
def test_a_client_that_fails_in_staging_is_not_swapped_in(project, name, addition, message):
    """Staging imports this project's code, and not the one that is installed."""
    with (project.root / name).open("a") as file:
        file.write(f"\n{addition}\n")
    before = project.contents()
    with pytest.raises(CodegenError, match=message):
        project.regenerate(SPEC)
    assert project.contents() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_tree_as_it_was(project, tmp_path, number):
    """It prints one line, and the staging folder is removed."""
    (spec := tmp_path / "spec.json").write_text(json.dumps(SPEC))
    (scratch := tmp_path / "scratch").mkdir()
    # Staging now waits in its last step, until it is stopped.
    with (project.root / "overrides" / "errors.py").open("a") as file:
        file.write("\nimport time\ntime.sleep(60)\n")
    before = project.contents()
    with project.start("-m", "codegen", "--spec", spec, TMPDIR=str(scratch)) as process:
        next(line for line in process.stderr if "Importing every module" in line)
        process.send_signal(number)
        assert process.stderr.read() == "Interrupted.\n"
    assert process.returncode == 130
    assert project.contents() == before
    assert not list(scratch.iterdir())


@pytest.fixture
def at_rename(monkeypatch):
    """Have something happen just before the nth rename."""
    rename = Path.rename

    def arrange(number, event):
        calls = iter(range(1, 100))

        def counted(self, target):
            if next(calls) == number:
                event()
            return rename(self, target)

        monkeypatch.setattr(Path, "rename", counted)

    return arrange


@pytest.mark.parametrize("number", range(1, 7))
def test_a_swap_that_fails_at_any_step_is_undone(project, at_rename, number):
    """The package, the link and the lock are all back."""

    def fail():
        raise PermissionError("the file is in use")

    before = project.contents()
    at_rename(number, fail)
    with pytest.raises(CodegenError, match="the file is in use"):
        swap(FILES, project.root)
    assert project.contents() == before


def test_a_swap_that_has_begun_is_finished(project, at_rename):
    """A signal in the middle does not leave the swap half done."""
    at_rename(3, lambda: os.kill(os.getpid(), signal.SIGINT))
    swap(FILES, project.root)
    assert FILES.items() <= project.contents().items()
    assert project.contents()["sume_client/overrides"] == Path("../overrides")
