"""The API key goes to the API alone, and no secret or prompt is logged."""

import logging
import traceback
from urllib.parse import urlsplit

import pytest

from sume_client import AuthenticationError, SumeError, TransferError
from sume_client.testing import FakeSume
from tests.support.orders import teaser, video


def has_key(request, fake):
    return fake.api_key in f"{request.headers}{request.url}{request.body}"


def test_no_other_host_receives_the_key(fake, connect, socket_options, tmp_path):
    """Not the upload or artifact host, a foreign status_url, or the target of a redirect."""
    stranger, sume = FakeSume(), connect(max_retries=0, **socket_options)
    with stranger.serve() as elsewhere:
        fake.artifacts_redirect = True
        result = video(sume, image_url=sume.upload(b"a cup", filename="cup.png")).wait()
        sume.download(result.output, tmp_path)

        fake.faults.redirect(f"{elsewhere}/v1/health", on="download")
        sume.download(result.output.url, tmp_path)
        fake.faults.rewrite(lambda reply: reply["data"].update(status_url=f"{elsewhere}/v1/runs/1"))
        with pytest.raises(AuthenticationError):
            teaser(sume).wait()
        fake.faults.redirect(f"{elsewhere}/v1/jobs", on="any", times=2)
        for call in (lambda: sume.jobs.get(result.id), lambda: teaser(sume, take=1)):
            with pytest.raises(SumeError, match="307"):
                call()

    assert [request.path for request in stranger.requests] == ["/v1/health", "/v1/runs/1"]
    everything = fake.requests + stranger.requests
    assert len({urlsplit(request.url).netloc for request in everything}) == 3
    with_key = {urlsplit(request.url).netloc for request in everything if has_key(request, fake)}
    assert with_key == {urlsplit(socket_options["base_url"]).netloc}


def test_logs_tell_what_happened_and_no_more(fake, connect, socket_options, caplog):
    """At any level, on any logger."""
    caplog.set_level(logging.DEBUG)
    sume = connect(**socket_options)
    url = sume.upload(b"a cup", filename="cup.png")
    fake.faults.error("rate_limited")
    for _ in range(2):
        receipt = video(sume, prompt="A confidential cup", image_url=url)
    ours = [r.getMessage() for r in caplog.records if r.name == "sume_client"][-3:]
    route, key = "POST /v1/video-router/generate", f"key={receipt.idempotency_key}"
    assert ours[0].startswith(f"{route} status=429 attempt=1 request_id=req_")
    assert ours[1].startswith(f"{route} status=202 attempt=2") and ours[1].endswith(key)
    assert ours[2].startswith(f"{route} {key} was bought")
    [put] = [request for request in fake.requests if request.kind == "upload"]
    for secret in (fake.api_key, "confidential", put.path):
        assert secret not in caplog.text


def test_an_echoed_key_is_struck_out(fake, sume):
    """Of the message and of the details."""
    fake.faults.error("invalid_request", details={"errors": [{"message": fake.api_key}]})
    with pytest.raises(SumeError, match=r"\[API key\]") as caught:
        teaser(sume)
    assert fake.api_key not in f"{caught.value}{vars(caught.value)}"


def test_an_upload_url_is_in_no_error_or_repr(fake, connect):
    """Anybody who has it can write the file."""
    sume = connect(max_retries=0)
    fake.faults.break_upload()
    with pytest.raises(TransferError) as caught:
        sume.upload(b"a cup", filename="cup.png")
    assert fake.requests[-1].path not in "".join(traceback.format_exception(caught.value))
    ticket = sume.files.generate_upload_url(content_type="image/png", size_bytes=1)
    assert ticket.data.public_url in repr(ticket)
    assert ticket.data.upload_url not in repr(ticket)
