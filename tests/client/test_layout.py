"""A reader can follow one paid call through a few files."""

import sys
from pathlib import Path

import httpx

import sume_client
from tests.support.orders import video


def test_a_paid_call_enters_few_of_our_files(sqlite_ledger):
    """A router call with a business id, on SQLite, once everything is imported."""
    reply = {"data": {"id": "job_1", "usd": 0.8}}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=reply))
    files, package = set(), str(Path(sume_client.__file__).parent)
    with sume_client.Sume(api_key="key", ledger=sqlite_ledger, transport=transport) as sume:
        video(sume, business_id="first")
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            video(sume, business_id="second")
        finally:
            sys.setprofile(None)
    assert 10 < len([name for name in files if name.startswith(package)]) <= 22
