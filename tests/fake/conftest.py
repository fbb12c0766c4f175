"""The fake is tested with plain httpx, so that these tests do not depend on the client."""

from contextlib import ExitStack

import httpx
import pytest


class Caller:
    """Short ways to make the usual requests."""

    def __init__(self, http, api_key):
        self.http = http
        self.api_key = api_key

    def using(self, api_key):
        return Caller(self.http, api_key)

    def get(self, url, **params):
        return self.http.get(url, params=params or None, headers={"x-api-key": self.api_key})

    def post(self, url, body=None, key=None, **options):
        headers = {"authorization": f"Bearer {self.api_key}"}
        if key is not None:
            headers["idempotency-key"] = key
        return self.http.post(url, json=body, headers=headers, **options)

    def video(self, key=None, timeout=5, **fields):
        body = {"model": "seedance-2.5", **fields}
        return self.post("/v1/video-router/generate", body, key, timeout=timeout)

    def run(self, key=None, cap=2):
        body = {"instruction": "A teaser", "generation_spend_cap_usd": cap}
        return self.post("/v1/agent/completions", body, key)

    def buy(self, key=None, **fields):
        return self.video(key, **fields).json()["data"]["job"]["id"]

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}").json()["data"]["job"]

    def artifacts(self, job_id):
        return self.get(f"/v1/jobs/{job_id}/result").json()["data"]["result"]["artifacts"]

    def offer(self, size=5):
        body = {"content_type": "image/png", "size_bytes": size, "filename": "a cup.png"}
        return self.post("/v1/files/generate-upload-url", body).json()["data"]

    def put(self, offer, content=b"hello", headers=()):
        headers = offer["upload_headers"] | dict(headers)
        return self.http.put(offer["upload_url"], content=content, headers=headers)


@pytest.fixture
def caller_by(fake):
    with ExitStack() as stack:

        def caller_by(way):
            if way == "socket":
                # Loading the trust store would be most of each test's time, and this is plain HTTP.
                options = {"base_url": stack.enter_context(fake.serve()), "verify": False}
            else:
                options = {"base_url": fake.base_url, "transport": fake.transport}
            http = stack.enter_context(httpx.Client(trust_env=False, **options))
            return Caller(http, fake.api_key)

        yield caller_by


@pytest.fixture(params=["transport", "socket"])
def api(request, caller_by):
    """A caller in process, and then one over a socket."""
    return caller_by(request.param)


@pytest.fixture
def local(caller_by):
    """A caller in process, for rules that do not depend on the connection."""
    return caller_by("transport")


@pytest.fixture
def refusal():
    return lambda reply: (reply.status_code, reply.json()["error"]["code"])
