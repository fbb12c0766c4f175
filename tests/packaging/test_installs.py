"""The package as users get it, used outside the checkout."""

import os
import shutil
import subprocess
import zipfile

import pytest

from tests.docs.test_manual import examples
from tests.support.environments import ROOT, environment, uv

pytestmark = pytest.mark.slow


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.test"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What would be committed now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("overrides", "sume_client", "codegen"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "--no-gpg-sign", "-m", "Test")
    return folder


def build(source, kind, folder):
    uv("build", f"--{kind}", "--out-dir", folder / "dist", source)
    [built] = (folder / "dist").glob("sume*")
    return built


def run(python, *arguments, **variables):
    """With nothing of the checkout on the path."""
    env = {**os.environ, **variables}
    command = [python, "-I", *arguments]
    return subprocess.run(command, cwd=python.parent, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_the_demo_and_the_readme(fake, repository, tmp_path, source):
    """Beside PyPI's `overrides`, which it must not shadow."""
    url = (
        f"git+{repository.as_uri()}"
        if source == "git"
        else build(repository, source, tmp_path).as_uri()
    )
    python = environment(tmp_path / "env", f"sume-typed-client[langgraph] @ {url}", "overrides")
    demo = run(python, python.with_name("sume-client"), "demo")
    assert demo.returncode == 0 and "simulated" in demo.stdout.lower(), demo.stderr
    script = f"from overrides import override\n{examples(ROOT / 'README.md')[0]}"
    with fake.serve() as base_url:
        done = run(python, "-c", script, SUME_API_KEY=fake.api_key, SUME_API_BASE_URL=base_url)
    assert done.stdout.endswith("video.mp4 0.80\n"), done.stderr
    assert len(fake.charges) == 1


def test_the_wheel_holds_one_typed_package(repository, tmp_path):
    """The same one when it is built from a clone without symlinks."""
    git(tmp_path, "clone", "-c", "core.symlinks=false", repository, "clone")
    assert (tmp_path / "clone/sume_client/overrides").is_file()
    names, without_symlinks = (
        sorted(zipfile.ZipFile(build(source, "wheel", tmp_path / source.name)).namelist())
        for source in (repository, tmp_path / "clone")
    )
    assert names == without_symlinks == sorted(set(names))
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {
        "sume_client"
    }
    assert {"sume_client/py.typed", "sume_client/overrides/paid/submit.py"} <= set(names)


def test_an_install_with_no_extras_works_and_names_what_it_lacks(repository, tmp_path):
    """The client works, and what needs an extra names it."""
    python = environment(tmp_path / "env", repository)
    script = """
from sume_client import *
from sume_client.testing import FakeSume
sume = FakeSume().client()
receipt = sume.image_router.generate(model="flux-2-pro", prompt="A", generation_spend_cap_usd=1)
print(receipt.wait().cost_usd, sume.jobs.get(receipt.id).data.job.status)
import sume_client.langgraph
"""
    done = run(python, "-c", script)
    assert done.stdout == "0.03 completed\n"
    assert "sume-typed-client[langgraph]" in done.stderr.splitlines()[-1]
    assert "sume-typed-client[langgraph]" in run(python, "-m", "sume_client", "demo").stderr
