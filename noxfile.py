"""The project's tasks. `nox -l` lists them, and each one installs what it needs."""

from __future__ import annotations

import os

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = ".[langgraph,postgres,redis]"
#: Many tests wait for a server, a timeout or another process, so run two for each core.
IN_PARALLEL = ("-n", str(min(2 * (os.cpu_count() or 1), 12)), "--dist", "loadgroup")


def groups(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


def cache_bytecode(session: nox.Session) -> None:
    """The tests start many processes. With no bytecode, each would compile LangGraph again."""
    session.env["PYTHONDONTWRITEBYTECODE"] = None


def install_everything(session: nox.Session, *more: str) -> None:
    cache_bytecode(session)
    needed = ("codegen", "test", "hosts", "typing", "packaging")
    session.install("-e", EXTRAS, *groups(*needed), *more)


@nox.session
def demo(session: nox.Session) -> None:
    """Watch an agent replay without paying twice, against a simulated Sume."""
    session.install("-e", ".[langgraph]")
    session.run("sume-client", "demo")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments go to pytest."""
    install_everything(session)
    session.run("pytest", *(session.posargs or ["-q", *IN_PARALLEL]))


@nox.session
def coverage(session: nox.Session) -> None:
    """Run the tests under coverage, which is much slower, and fail below 95%."""
    install_everything(session)
    session.run("coverage", "erase")
    session.run("coverage", "run", "-m", "pytest", "-q", *IN_PARALLEL)
    session.run("coverage", "combine", "-q")
    session.run("coverage", "report")


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style of all code, and the types and layers of the source."""
    session.install("-e", EXTRAS, *groups("codegen", "lint"), "mypy")
    session.run("ruff", "check")
    session.run("ruff", "check", "--preview", "--select", "PLC2701")  # private imports
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict")
    session.run("lint-imports")


@nox.session
def regenerate(session: nox.Session) -> None:
    """Generate the client from Sume's document. Takes --spec PATH_OR_URL, --offline, --help."""
    # Not the project itself: this must work when the generated package is broken.
    session.install(*PROJECT["project"]["dependencies"], *groups("codegen"))
    session.run("python", "-m", "codegen", *session.posargs)


@nox.session(python=["3.11", "3.13"], venv_backend="uv")
@nox.parametrize("resolution", ["lowest-direct", "highest"], ids=["oldest", "newest"])
def versions(session: nox.Session, resolution: str) -> None:
    """Test what ships, with the oldest and the newest dependencies that we declare."""
    # Without the generator, whose own pins would narrow the range.
    session.install("--resolution", resolution, "-e", EXTRAS, "--group", "test")
    cache_bytecode(session)
    need_other_tools = ("codegen", "typing", "packaging", "docs/test_types.py")
    left_out = [f"--ignore=tests/{name}" for name in need_other_tools]
    session.run("pytest", "-q", *IN_PARALLEL, *left_out, *session.posargs)


@nox.session
def corpus(session: nox.Session) -> None:
    """Regenerate from each large public document, and run the client's tests on the result."""
    install_everything(session)
    env = {"SUME_CORPUS": "all", "SUME_NO_SKIPS": "1"}
    session.run("pytest", "tests/codegen/test_corpus.py", *session.posargs, env=env)


@nox.session
def chaos(session: nox.Session) -> None:
    """Kill workers and stores in mid-call, and audit the charges. Takes --help."""
    session.install("-e", ".[postgres,redis]")
    cache_bytecode(session)
    session.run("python", "-m", "tests.chaos", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks that are named, or all."""
    install_everything(session, "mycelium-runtime==1.38.5")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def service(session: nox.Session) -> None:
    """Run the example service against a simulated Sume. Takes --postgres URL and --help."""
    checkpointers = ("langgraph-checkpoint-postgres", "langgraph-checkpoint-sqlite")
    session.install("-e", ".[langgraph,postgres]", "fastapi", "uvicorn", *checkpointers)
    session.run("python", "-m", "examples.service", *session.posargs)


@nox.session
def agent_server(session: nox.Session) -> None:
    """Run the Agent Server example on `langgraph dev`, against a simulated Sume."""
    session.install("-e", ".[langgraph]", "langgraph-cli[inmem]")
    session.run("python", "examples/agent_server/simulate.py", *session.posargs)


@nox.session
def picture(session: nox.Session) -> None:
    """Run the demo, and draw its output as docs/demo.svg for the README."""
    session.install("-e", ".[langgraph]", "rich")
    session.run("python", "-m", "tests.demo.picture")


@nox.session(venv_backend="venv")
def real_model(session: nox.Session) -> None:
    """Try the replay rule with two small real models. It downloads them, and is slow."""
    session.install("-e", ".[langgraph]", "torch==2.13.0", "transformers>=5")
    session.run("python", "-m", "tests.real_model", *session.posargs)


@nox.session
def live(session: nox.Session) -> None:
    """Check our assumptions against Sume, with your key. Spends nothing without --max-usd."""
    session.install("-e", ".")
    session.run("sume-client", "live", *session.posargs)
