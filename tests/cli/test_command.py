import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from sume_client import __version__
from tests.support.servers import free_port

COMMAND = [sys.executable, "-m", "sume_client"]
MANUAL = Path(__file__).parents[2] / "docs" / "cli.md"


def run(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(words, text=True, timeout=120, **options)


def test_version_names_the_release():
    """The module runs as a command, and names the release."""
    ran = run(*COMMAND, "--version")
    assert (ran.returncode, ran.stdout) == (0, f"sume-client {__version__}\n")


def test_an_empty_list_names_the_namespace_from_the_environment(cli, buy, monkeypatch):
    """The message says where the command looked, and that was not under the API key."""
    buy()
    monkeypatch.setenv("SUME_NAMESPACE", "shop")
    assert "the namespace 'shop'" in cli("ledger list").out


def test_the_manual_has_every_command_and_option(cli):
    """Whatever `--help` offers is in docs/cli.md."""
    manual, lines, seen = MANUAL.read_text(), [""], set()
    for line in lines:
        ran = cli(f"{line} --help")
        assert ran.status == 0
        lines += [f"{line} {name}".strip() for name in re.findall(r"(?m)^    (\w+)", ran.out)]
        seen |= set(re.findall(r"--[a-z-]+[a-z]", ran.out))
    assert "ledger reconcile" in lines
    assert [name for name in (*lines[1:], *seen) if name not in manual] == []


@pytest.mark.parametrize("line", ["", "ledger", "nonsense", "doctor --led x", "ledger prune"])
def test_a_wrong_command_line_points_at_the_help(cli, line):
    """It exits 2 and points at the help, in JSON too if that was asked for."""
    plain, as_json = cli(line), cli(line, "--json")
    assert (plain.status, plain.out, as_json.status, as_json.err) == (2, "", 2, "")
    assert "--help" in plain.err
    message = plain.err.removeprefix("sume-client: ").strip()
    assert as_json.json == {"error": {"type": "InputError", "message": message}}


@pytest.mark.parametrize(
    "line",
    [
        "ledger list --ledger postgresql://me:hunter22@HOST/db",
        "ledger list --ledger postgresql://HOST/db?password=hunter22",
        "ledger list --ledger redis://:hunter22@HOST",
        "ledger list --ledger postgresql://me:hun@ter22@HOST/db",
        "ledger list postgresql://me:hunter22@HOST/db",
        "--ledgr redis://:hunter22@HOST doctor",
        "doctor --ledger redis://:hunter22@HOST",
        "doctor --base-url http://me:hunter22@HOST",
        "doctor --api-key sume_live_hunter22",
        "ledger show KEY",
    ],
)
def test_no_secret_is_shown(cli, fake, buy, line):
    """Not when a server is down, nor when the secret is typed in the wrong place."""
    buy()
    line = line.replace("HOST", f"127.0.0.1:{free_port()}").replace("KEY", fake.api_key)
    for ran in cli(line), cli(line, "--json"):
        assert ran.status != 0
        assert "ter22" not in ran.out + ran.err and fake.api_key not in ran.out + ran.err


def test_stored_text_cannot_drive_the_terminal(cli, fake, buy):
    """Escapes from Sume or from a business id are spelled out, and JSON keeps them whole."""
    job_id, business_id = "job\x1b[2J\n", "a\x9b31m\u202eb"
    fake.faults.rewrite(lambda reply: reply["data"]["job"].update(id=job_id))
    key = buy(business_id=business_id).idempotency_key
    buy("Only a job that has ended is pruned", business_id=business_id, wait=True)
    for line in "list", f"show {key}", "spend", "list --json", "prune --older-than 0s --dry-run":
        out = cli(f"ledger {line}").out
        assert out.replace("\n", "").isprintable() and "\\u202e" in out
    claim = cli(f"ledger show {key} --json").json["claim"]
    assert (claim["job_id"], claim["business_id"]) == (job_id, business_id)


def test_text_is_escaped_for_a_terminal_without_unicode(buy):
    """What it cannot show is spelled out."""
    buy(business_id="注文")
    ran = run(*COMMAND, "ledger", "spend", env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert ran.returncode == 0 and "\\u6ce8" in ran.stdout


def test_a_closed_pipe_ends_it_quietly(buy):
    """It ends quietly, as under `| head`."""
    buy()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        ran = run(*COMMAND, "ledger", "list", stdout=closed)
    assert (ran.returncode, ran.stderr) == (141, "")


def test_ctrl_c_ends_it_quietly(cli, fake):
    """It ends quietly."""
    main_thread = threading.main_thread().ident
    fake.faults.call(lambda _: signal.pthread_kill(main_thread, signal.SIGINT), on="any")
    assert cli("doctor") == (130, "", "")


def test_the_demo_runs():
    """It needs no key, and says that the service is simulated."""
    ran = run(*COMMAND, "demo")
    assert ran.returncode == 0 and "simulated" in ran.stdout.lower()


def test_the_demo_names_its_extra():
    """Without LangGraph it says what to install."""
    program = (
        "import sys; sys.modules['langgraph'] = None;"
        "from sume_client.overrides.cli import main; sys.exit(main(['demo']))"
    )
    ran = run(sys.executable, "-c", program)
    assert ran.returncode == 2 and "sume-typed-client[langgraph]" in ran.stderr
    assert "Traceback" not in ran.stderr


def test_the_demo_has_no_json(cli):
    """A script gets an error that it can parse, and not prose."""
    ran = cli("demo --json")
    assert ran.status == 2 and "no --json" in ran.json["error"]["message"]
