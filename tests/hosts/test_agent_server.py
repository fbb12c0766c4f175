"""The example project on a real `langgraph dev`, driven through its SDK as a chat page does."""

import asyncio
import base64
import json
import shutil
import time
import uuid
from pathlib import Path

import httpx
import pytest
from langgraph.pregel.remote import RemoteGraph
from langgraph_sdk import get_client, get_sync_client
from langgraph_sdk.errors import ConflictError, NotFoundError

from examples.agent_server import simulate
from sume_client import InputError, Sume
from sume_client.langgraph import SumeResumer
from sume_client.testing import FakeSume, sign_webhook
from tests.parking.studio import event_for, leftovers
from tests.support.servers import free_port

pytest.importorskip("langgraph_api", reason="Agent Server is in the `hosts` dependency group")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("agent_server")]

USERS = [f"user{number}" for number in range(50)]
APPROVE = {"resume": {"decisions": [{"type": "approve"}]}}


def eventually(read):
    deadline = time.monotonic() + 300
    while not (value := read()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


class Server:
    def __init__(self, fake, project, url):
        self.fake, self.project, self.url, self.users = fake, project, url, iter(USERS)

    def is_up(self):
        try:
            return httpx.get(f"{self.url}/ok").is_success
        except httpx.TransportError:
            return False


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The example as it is, with the graphs of graphs.py beside its own."""
    project, port = simulate.copy_project(tmp_path_factory.mktemp("server")), free_port()
    shutil.copy(Path(__file__).with_name("graphs.py"), project)
    config = json.loads((project / "langgraph.json").read_text())
    config["graphs"] |= {name: f"./graphs.py:{name}" for name in ("waiting", "budgeted", "parking")}
    (project / "langgraph.json").write_text(json.dumps(config))
    server, log = Server(FakeSume(), project, f"http://127.0.0.1:{port}"), project / "log"
    server.fake.poll_after_seconds = 0.2
    with (
        pytest.MonkeyPatch.context() as patch,
        log.open("w") as output,
        server.fake.serve() as server.sume_url,
    ):
        patch.setenv("USER_TOKENS", ",".join(f"{name}:{name}-token" for name in USERS))
        patch.setenv("SWEEP_SECONDS", "0.5")
        with simulate.serve(
            project, server.fake, server.sume_url, port, stdout=output, stderr=output
        ) as process:
            eventually(lambda: server.is_up() or process.poll() is not None)
            assert server.is_up(), log.read_text()
            yield server
    for trouble in ("Could not resume", "The sweep failed", "BlockingError"):
        assert trouble not in log.read_text()


class Page:
    """One user's chat page, open on one thread."""

    def __init__(self, server):
        self.fake, self.user = server.fake, next(server.users)
        headers = {"Authorization": f"Bearer {self.user}-token"}
        self.login = {"url": server.url, "api_key": None, "headers": headers}
        self.client = get_sync_client(**self.login)
        self.graph, self._earlier = "agent", len(self.fake.charges)
        self.new_thread()

    def new_thread(self):
        self.thread = self.client.threads.create()["thread_id"]

    def run(self, **options):
        return self.client.runs.wait(self.thread, self.graph, **options)

    def say(self, content="A red fox", **options):
        return self.run(input=said(content), **options)

    def start(self, content="A red fox", **options):
        return self.client.runs.create(self.thread, self.graph, input=said(content), **options)

    def buy(self, content="A red fox", **options):
        self.say(content, **options)
        return self.run(command=APPROVE, **options)

    def answer(self):
        """Wait until the thread is idle, and return its last message."""
        eventually(lambda: self.client.threads.get(self.thread)["status"] == "idle")
        return last_text(self.client.threads.get_state(self.thread)["values"])

    def before_model(self):
        history = self.client.threads.get_history(self.thread, limit=100)
        return [state for state in history if state["next"] == ["model"]][-1]["checkpoint"]

    @property
    def charges(self):
        return self.fake.charges[self._earlier :]


def said(content):
    return {"messages": [{"type": "human", "id": str(uuid.uuid4()), "content": content}]}


def last_text(state):
    return state["messages"][-1]["content"]


def question(state):
    [interrupt] = state["__interrupt__"]
    return interrupt["value"]


@pytest.fixture
def open_page(server):
    pages = []

    def open_page():
        pages.append(Page(server))
        return pages[-1]

    yield open_page
    server.fake.release()
    for page in pages:
        page.client.close()


@pytest.fixture
def page(open_page):
    return open_page()


def test_h1_a_page_shows_the_question_and_its_approve_buys(page):
    """An answer that cannot be read asks again."""
    asked = question(page.say())
    [action], [review] = asked["action_requests"], asked["review_configs"]
    assert (action["name"], action["args"]["model"]) == ("sume_generate_video", "kling-4")
    assert "$0.80" in action["description"]
    assert review == {"action_name": action["name"], "allowed_decisions": ["approve", "reject"]}

    again = question(page.run(command={"resume": "yes please"}))
    assert (again["calls"], page.charges) == (asked["calls"], [])
    assert last_text(page.run(command=APPROVE)).startswith("Here is your video: http")
    assert len(page.charges) == 1


def test_h1_a_pages_reject_tells_the_model_why(page):
    page.say()
    state = page.run(command={"resume": {"decisions": [{"type": "reject", "message": "Too long"}]}})
    assert "Too long" in last_text(state) and page.charges == []


def test_the_examples_sweep_resumes_a_thread_whose_webhook_is_lost(page):
    page.fake.hold()
    assert question(page.buy())["type"] == "sume_wait"
    page.fake.release()
    assert page.answer().startswith("Here is your video: http") and len(page.charges) == 1
    assert [run["metadata"]["owner"] for run in page.client.runs.list(page.thread)] == [
        page.user
    ] * 3


def test_the_examples_route_takes_only_signed_webhooks_and_needs_no_login(page, server):
    """The thread is resumed once, though the event comes twice and the sweep runs too."""
    page.fake.hold()
    [job] = question(page.buy())["jobs"]
    page.fake.release()
    body, url = page.fake.webhook_body(job), f"{server.url}/webhooks/sume"
    headers = sign_webhook(body, page.fake.webhook_secret)
    statuses = [httpx.post(url, content=body, headers=h).status_code for h in ({}, *[headers] * 2)]
    assert statuses == [401, 204, 204] and page.answer().startswith("Here is your video")
    assert len(page.client.runs.list(page.thread)) == 3


def test_each_user_has_a_budget_and_threads_of_their_own(page, open_page):
    """Two videos of $0.80 fit in $2. A page cannot name another owner to get a third."""
    other = open_page()
    for _ in range(2):
        page.buy()
        page.new_thread()
    owner = {"owner": other.user}
    refused = page.buy(metadata=owner, config={"configurable": owner, "metadata": owner})
    assert "budget" in last_text(refused) and len(page.charges) == 2
    assert last_text(other.buy()).startswith("Here is your video")
    with pytest.raises(NotFoundError):
        other.client.threads.get_state(page.thread)


def test_regenerate_buys_again_while_a_retried_run_and_a_resumed_approval_are_free(page):
    """The recipe in the example's auth.py. The page sends no request id of its own."""
    first = last_text(page.buy())
    page.run(checkpoint=page.before_model())
    page.fake.faults.drop(times=10)
    with pytest.raises(Exception, match="ReplyLostError"):
        page.run(
            command=APPROVE, checkpoint=page.client.threads.get_state(page.thread)["checkpoint"]
        )
    page.fake.faults.clear()
    second = last_text(page.run())
    assert second.startswith("Here is your video") and second != first
    assert len(page.charges) == 2


def test_a_new_request_id_regenerates_and_the_same_one_is_free(page):
    """For a page of your own, which can name each click."""
    page.graph = "waiting"
    page.say()
    fork = {"checkpoint": page.before_model()}
    clicks = [{"configurable": {"sume_request_id": name}} for name in ("one", "one", "two")]
    jobs = [json.loads(last_text(page.run(config=config, **fork)))["id"] for config in clicks]
    assert jobs == [page.charges[number].id for number in (1, 1, 2)] and len(page.charges) == 3


@pytest.fixture
def elsewhere(page, server):
    """A resumer in this process, for the graph that the server's own does not resume."""
    page.graph, errors = "parking", []
    ledger = f"sqlite:///{server.project}/ledger.db.others"
    with Sume(api_key=page.fake.api_key, base_url=server.sume_url, ledger=ledger) as sume:

        def make(graph=None, **options):
            graph = graph or RemoteGraph("parking", sync_client=page.client)
            return SumeResumer(sume, graph, on_error=lambda _, e: errors.append(e), **options)

        make.errors = errors
        yield make
        assert (errors, leftovers(sume)) == ([], [])


def park(page, **options):
    page.fake.hold()
    [job] = question(page.say(**options))["jobs"]
    eventually(lambda: page.client.threads.get(page.thread)["status"] == "interrupted")
    page.fake.release()
    return job


@pytest.mark.parametrize("given_as", ["context", "configurable"])
def test_h2_a_webhook_in_another_process_resumes_once_with_the_context(page, elsewhere, given_as):
    """A list is in the context, and no checkpoint keeps that."""
    brand = {"name": "Acme", "colours": ["red", "gold"]}
    options = {"config": {"configurable": {**brand, "tier": 2}}}
    job = park(page, **({"context": brand} if given_as == "context" else options))
    resumer, event = elsewhere(), event_for(page.fake, job)
    assert (resumer.handle(event), resumer.handle(event), resumer.sweep()) == (
        [page.thread],
        [],
        [],
    )
    answer = json.loads(page.answer())
    assert (answer["id"], answer["status"], answer["brand"]) == (job, "completed", brand)
    assert answer["tier"] == (None if given_as == "context" else 2)
    assert (len(page.charges), len(page.client.runs.list(page.thread))) == (1, 2)


def test_h2_sweeps_at_the_same_time_resume_once(page, elsewhere):
    async def sweep_three_times():
        async with get_client(**page.login) as client:
            resumer = elsewhere(RemoteGraph("parking", client=client))
            return await asyncio.gather(*(resumer.asweep() for _ in range(3)))

    job = park(page)
    assert sorted(asyncio.run(sweep_three_times())) == [[], [], [page.thread]]
    assert (json.loads(page.answer())["id"], len(page.client.runs.list(page.thread))) == (job, 2)


def test_a_resumed_run_that_fails_on_the_server_is_retried(page, elsewhere):
    job, resumer = park(page, config={"configurable": {"outage": True}}), elsewhere()
    assert resumer.sweep() == [] and "provider is down" in str(elsewhere.errors.pop())
    assert (resumer.sweep(), json.loads(page.answer())["id"]) == ([page.thread], job)


def test_a_thread_with_a_run_of_its_own_is_left_for_a_later_sweep(page, elsewhere):
    job, resumer = park(page), elsewhere()
    queued = page.start("Any news?", after_seconds=3600)
    assert resumer.sweep() == []
    page.client.runs.cancel(page.thread, queued["run_id"])
    assert eventually(resumer.sweep) == [page.thread] and json.loads(page.answer())["id"] == job


def test_a_thread_that_was_deleted_on_the_server_is_forgotten(page, elsewhere):
    park(page)
    page.client.threads.delete(page.thread)
    assert elsewhere(forget_after=0).sweep() == []
    with pytest.raises(InputError, match="Leave out invoke="):
        elsewhere(invoke=print)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        *((how, "A red fox") for how in ("stop", "interrupt", "rollback", "enqueue", "reject")),
        ("stop", "Try again"),
        ("interrupt", "Any news?"),
        ("rollback", "A red fox, and please hurry"),
    ],
)
def test_h3_stop_or_a_second_message_while_the_job_runs(page, how, words):
    """One video is bought, and it arrives."""
    page.graph = "waiting"
    page.fake.hold()
    first = page.start()
    eventually(lambda: page.charges)
    if how == "stop":
        page.client.runs.cancel(page.thread, first["run_id"], wait=True)
        last = page.start(words)
    elif how == "reject":
        with pytest.raises(ConflictError):
            page.start(words, multitask_strategy=how)
        last = first
    else:
        last = page.start(words, multitask_strategy=how)
    if how in ("interrupt", "rollback"):
        eventually(lambda: page.client.runs.get(page.thread, last["run_id"])["status"] != "pending")
    page.fake.release()
    answer = json.loads(last_text(page.client.runs.join(page.thread, last["run_id"])))
    assert [(charge.id, "completed") for charge in page.charges] == [
        (answer["id"], answer["status"])
    ]


def test_the_same_words_after_the_answer_are_a_new_request(page):
    """Unlike the same words that were queued while the job ran."""
    page.graph = "waiting"
    jobs = [json.loads(last_text(page.say()))["id"] for _ in range(2)]
    assert jobs == [charge.id for charge in page.charges]


def stateless(page, graph, **settings):
    config = {"configurable": settings}
    return last_text(page.client.runs.wait(None, graph, input=said("A red fox"), config=config))


def test_h4_a_stateless_run_that_is_delivered_twice_buys_once_within_its_budget(page):
    order = {"sume_business_id": f"{page.user}/order-1"}
    answers = [stateless(page, "budgeted", **order, sume_request_id=name) for name in "aab"]
    assert [json.loads(answer)["id"] for answer in answers[:2]] == [page.charges[0].id] * 2
    assert "budget" in answers[2] and len(page.charges) == 1


def test_h5_a_stateless_run_waits_in_place(page, elsewhere, monkeypatch):
    monkeypatch.setattr(page.fake, "job_polls", 3)
    assert json.loads(stateless(page, "parking"))["status"] == "completed"


def test_h6_an_attached_photo_is_uploaded_once_and_a_replay_is_free(page):
    """The block is as the stock chat page writes it."""
    before, data = len(page.fake.uploads), base64.b64encode(b"\x89PNG a cat").decode()
    photo = {"type": "image", "mimeType": "image/png", "data": data, "metadata": {"name": "a.png"}}
    same = {"config": {"configurable": {"sume_request_id": "message-1"}}}
    first = page.buy([{"type": "text", "text": "Animate this"}, photo], **same)
    replayed = page.run(checkpoint=page.before_model(), **same)
    assert last_text(first) == last_text(replayed) and "Here is your video" in last_text(first)
    [upload], [charge] = page.fake.uploads[before:], page.charges
    assert (charge.body["image_url"], upload.content_type) == (upload.public_url, "image/png")
    assert "made_from" in replayed["messages"][-2]["content"]
    assert data not in json.dumps([replayed["messages"][1:], replayed["sume_generations"]])


def test_a_page_cannot_write_our_bookkeeping(page):
    """It is not in the input schema, and the server drops it from a run's input."""
    [assistant] = page.client.assistants.search(graph_id="agent")
    fields = page.client.assistants.get_schemas(assistant["assistant_id"])["input_schema"]
    assert {name for name in fields["properties"] if "sume" in name} <= {"sume_take"}
    page.run(input=said("A red fox") | {"sume_turn": "mine", "sume_next_take": 7})
    values = page.client.threads.get_state(page.thread)["values"]
    assert values.get("sume_turn") != "mine" and not values.get("sume_next_take")
