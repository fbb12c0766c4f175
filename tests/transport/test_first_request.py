"""A process loads its certificates for its first request."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys
from sume_client import InputError, Sume

def buy():
    sume = Sume(api_key=sys.argv[1], base_url=sys.argv[2], ledger="memory://")
    try:
        print(sume.agent.completions.create(instruction="A cup", generation_spend_cap_usd=2).id)
    except InputError as error:
        print(error)
"""


@pytest.fixture
def run(fake, socket_options):
    def run(last_line, **variables):
        arguments = [PROGRAM + last_line, fake.api_key, socket_options["base_url"]]
        done = subprocess.run(
            [sys.executable, "-c", *arguments],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_it_can_be_made_while_python_exits(run, fake):
    """From Python 3.12, no thread can start then."""
    assert run("atexit.register(buy)").startswith("run_")
    assert len(fake.charges) == 1


def test_a_missing_certificate_file_is_reported_once(run, fake):
    assert "SSL_CERT_FILE (no-such-file.pem)" in run("buy()", SSL_CERT_FILE="no-such-file.pem")
    assert not fake.charges
