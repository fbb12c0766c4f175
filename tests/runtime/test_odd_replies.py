"""Whatever a 2xx reply holds, a generated method gives a result or a `SumeError`."""

import json

import httpx
import pytest

from sume_client import Sume, UnexpectedReplyError
from sume_client.overrides.runtime import resource as replies
from sume_client.overrides.runtime.call import Call, Operation

JOB = json.dumps({"data": {"job": {"id": "é"}, "jobs": [{"id": "é"}]}}, ensure_ascii=False)


def answering(content, content_type="application/json"):
    headers = {"content-type": content_type}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=content, headers=headers))
    return Sume(api_key="sume_live_x", transport=transport, max_retries=0)


def nested(depth):
    job = '{"input": ' + '{"a": [' * (depth // 2) + "]}" * (depth // 2) + "}"
    return f'{{"data": {{"job": {job}, "jobs": [{job}]}}}}'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("content_type", ["Application/JSON", "application/json; charset=hex"])
def test_json_is_read_whatever_its_mark_or_charset(encoding, content_type):
    """By a method, a paged method and `request`."""
    sume = answering(JOB.encode(encoding), content_type)
    assert sume.jobs.get("a").data.job.id == next(sume.jobs.list()).id == "é"
    assert sume.request("GET", "/v1/jobs/a") == json.loads(JOB)


def test_a_deep_reply_is_kept_whole():
    """At 600 levels it can still be read, printed and turned back into JSON."""
    sume = answering(nested(600))
    assert sume.jobs.get("a").to_dict() == json.loads(nested(600))
    assert repr(next(sume.jobs.list())).startswith("Job(input={'a': [")


@pytest.mark.parametrize(
    "content",
    [JOB.encode("latin-1"), b"\xef\xbb\xbf", nested(200_000)],
    ids=["not Unicode", "only a mark", "too deep"],
)
def test_unreadable_json_is_an_unexpected_reply(content):
    """For a method and a paged method."""
    sume = answering(content)
    for read in (lambda: sume.jobs.get("a"), lambda: list(sume.jobs.list())):
        with pytest.raises(UnexpectedReplyError):
            read()


@pytest.mark.parametrize("item", ["null", '"job_1"', "[]"])
def test_a_page_with_an_item_that_is_no_object_is_an_unexpected_reply(item):
    """The iterator does not raise a bare `ValueError`."""
    with pytest.raises(UnexpectedReplyError):
        list(answering(f'{{"data": {{"jobs": [{item}]}}}}').jobs.list())


def read_text(content, charset):
    sume = answering(content, f"text/plain; charset={charset}")
    return sume._fetch(Call(Operation("GET", "/v1/caption")), replies.text)


@pytest.mark.parametrize(
    ("encoding", "charset"),
    [("utf-8-sig", "UTF-8"), ("latin-1", "ISO-8859-1"), ("utf-8", "unknown"), ("utf-16", "utf-16")],
)
def test_text_is_read_in_its_charset(encoding, charset):
    """A byte order mark is not part of it."""
    assert read_text("é".encode(encoding), charset) == "é"


@pytest.mark.parametrize("charset", ["hex", "rot13", "zlib", "undefined", "idna"])
def test_a_charset_that_cannot_decode_text_is_an_unexpected_reply(charset):
    """Python knows these names, so httpx accepts them."""
    with pytest.raises(UnexpectedReplyError):
        read_text("é".encode(), charset)
