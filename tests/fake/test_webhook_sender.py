import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sume_client import verify_webhook

HOOK = "https://shop.test/hook"


@pytest.fixture
def received(fake):
    """The job id of each event that arrived with a valid signature."""
    ids = []
    secret = fake.webhook_secret
    fake.webhooks.send_to(lambda *message: ids.append(verify_webhook(*message, secret).job_id))
    return ids


@pytest.fixture
def shop():
    """A loopback server that records events and answers with the statuses in `answers`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.events.append((self.path, body, dict(self.headers)))
            self.send_response_only(server.answers.pop(0) if server.answers else 204)
            self.send_header("location", "/moved")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.events, server.answers = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_ended_jobs_that_asked_have_an_event(fake, local, received):
    """An event is posted once, after the job has ended, and only if it had a `webhook_url`."""
    fake.hold("queued")
    fake.fail_next_job()
    failed, completed, canceled = (local.buy(webhook_url=HOOK) for _ in range(3))
    local.buy()
    assert fake.webhooks.deliver() == []
    local.post(f"/v1/jobs/{canceled}/cancel")
    fake.release()
    events = [json.loads(attempt.body)["event"] for attempt in fake.webhooks.deliver()]
    assert events == ["job.canceled", "job.failed", "job.completed"]
    assert fake.webhooks.deliver() == []
    assert received == [canceled, failed, completed]


def test_repeat_delay_and_drop_each_apply_to_the_next_event(fake, local, received):
    """Each instruction applies to the next event, and a delay follows the fake's clock."""
    fake.webhooks.delay(600).drop().skip().repeat(3)
    late, dropped, plain, repeated = (local.buy(webhook_url=HOOK) for _ in range(4))
    fake.webhooks.deliver()
    assert received == [plain, repeated, repeated, repeated]
    fake.advance(600)
    fake.webhooks.deliver()
    fake.webhooks.post(dropped)
    assert received[4:] == [late, dropped]


def test_events_can_come_out_of_order(fake, local, received):
    """Events can come newest first, or in a shuffled order that the seed decides."""
    orders = []
    for order in ("newest_first", "shuffled", "shuffled"):
        jobs = [local.buy(webhook_url=HOOK) for _ in range(5)]
        orders.append([jobs.index(attempt.job_id) for attempt in fake.webhooks.deliver(order)])
    assert orders[0] == [4, 3, 2, 1, 0]
    assert orders[1] == orders[2] != sorted(orders[1]) == [0, 1, 2, 3, 4]


def test_an_event_can_come_before_the_receipt(fake, local, received):
    """A `call` fault can deliver the event while the submit is still unanswered."""
    fake.faults.call(lambda _: fake.webhooks.deliver())
    assert [local.buy(webhook_url=HOOK)] == received


def test_a_loopback_url_is_retried_up_to_ten_times(fake, local, shop):
    """A job's own loopback URL gets signed events. Errors are retried and redirects are errors."""
    shop.answers = [307] + [500] * 20
    job_id = local.buy(webhook_url=shop.url)
    for _ in range(12):
        fake.webhooks.deliver()
        fake.advance(1)
    assert [attempt.result for attempt in fake.webhooks.attempts] == [307] + [500] * 9
    assert {path for path, _, _ in shop.events} == {"/hook"}
    assert verify_webhook(*shop.events[0][1:], fake.webhook_secret).job_id == job_id


@pytest.mark.parametrize("url", [HOOK, "http://127.0.0.1.shop.test/", "ftp://127.0.0.1/", "hook"])
def test_other_urls_are_refused(fake, url):
    """`send_to` takes only an HTTP URL on loopback."""
    with pytest.raises(ValueError, match="not a loopback URL"):
        fake.webhooks.send_to(url)


def test_a_public_webhook_url_is_never_called(fake, local):
    """With no receiver set, a job's public `webhook_url` is an error that names the remedy."""
    local.buy(webhook_url=HOOK)
    with pytest.raises(ValueError, match="send_to"):
        fake.webhooks.deliver()


def test_background_delivery_reports_a_failed_callback(fake, local):
    """`running` posts without being asked, and raises the callback's exception when it ends."""
    called = threading.Event()
    fake.webhooks.send_to(lambda *_: (called.set(), 1 / 0))
    local.buy(webhook_url=HOOK)
    with pytest.raises(ZeroDivisionError), fake.webhooks.running():
        assert called.wait(10)


@pytest.mark.parametrize("posts", [False, True])
def test_a_run_posts_an_event_only_if_set(fake, local, received, posts):
    """`runs_post_webhooks` decides whether a run with a `webhook_url` has an event."""
    fake.runs_post_webhooks = posts
    body = {"instruction": "A teaser", "generation_spend_cap_usd": 1, "webhook_url": HOOK}
    run_id = local.post("/v1/agent/completions", body).json()["data"]["id"]
    fake.webhooks.deliver()
    assert received == [run_id] * posts
