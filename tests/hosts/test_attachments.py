"""`attachment:N` names a file in the user's messages."""

import base64
import hashlib
import json
import threading

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from sume_client.langgraph import SumeMiddleware, SumeState, sume_model
from sume_client.overrides.demo.model import ScriptedModel, tool_call
from sume_client.overrides.tools import attachments
from tests.langgraph.calls import image, video

CAT, DOG = b"\x89PNG a cat \xfb\xff\xfe" * 9 + b"!", b"\x89PNG a dog"
DATA = base64.b64encode(CAT).decode()
URL = "https://photos.example/cat.png"
one_way = pytest.mark.parametrize(("way", "flavour"), [("agent", "sync")])


def block(content=CAT, kind="image", mime_type="image/png"):
    return {"type": kind, "base64": base64.b64encode(content).decode(), "mime_type": mime_type}


def send(chat, blocks, *steps, config=None, **message):
    chat.steps = [step if isinstance(step, list) else [step] for step in steps]
    return chat.run({"messages": [HumanMessage(["Animate this", *blocks], **message)]}, config)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def chat(make_chat):
    return make_chat(marks=True)


def test_h6_a_photo_is_uploaded_once_and_a_reworded_replay_is_free(chat, fake):
    """Nothing that we store holds its bytes."""
    send(chat, [block()], video(prompt="The cat moves, cinematic", image_url="attachment:1"))
    [reused] = chat.replay(video(prompt="The cat moves, backlit", image_url=" Attachment: 1"))
    [upload], [charge] = fake.uploads, fake.charges
    assert (upload.sha256, upload.content_type) == (sha256(CAT), "image/png")
    made_from = json.loads(reused.text)["made_from"]
    assert charge.body["image_url"] == made_from["image_url"] == upload.public_url
    assert DATA not in str([chat.state["sume_generations"], chat.state["messages"][1:]])


def test_an_expired_upload_is_uploaded_again_once(chat, fake):
    send(chat, [block()], video(image_url="attachment:1"))
    fake.expire_uploads()
    told = chat.turn([video(prompt=text, image_url="attachment:1") for text in ("Run", "Jump")])
    assert [message.status for message in told] == ["success"] * 2
    assert (len(fake.uploads), len(fake.charges)) == (2, 3)


@one_way
def test_a_call_is_not_asked_about_a_sibling_that_still_tries_the_expired_upload(chat, fake):
    send(chat, [block()], video(image_url="attachment:1"))
    fake.expire_uploads()
    bought = threading.Event()

    def hold_the_first(request):
        if not held:
            held.append(request)
            bought.wait(60)
        elif request.json["image_url"] != held[0].json["image_url"]:
            bought.set()

    held = []
    fake.faults.call(hold_the_first, when="before", times=3)
    told = chat.turn([video(prompt=text, image_url="attachment:1") for text in ("Run", "Jump")])
    assert ([message.status for message in told], len(fake.charges)) == (["success"] * 2, 3)


def test_a_file_that_sume_can_never_read_is_reported_to_the_model(chat, fake):
    fake.faults.error("media_unreadable", times=2)
    [message] = send(chat, [block()], video(image_url="attachment:1"))
    assert "cannot read" in message.text and "refresh" not in message.text
    assert (len(fake.uploads), fake.charges) == (2, [])


@one_way
def test_a_data_url_from_the_model_is_refused(chat, fake):
    [message] = chat.turn(video(image_url=f"data:image/png;base64,{DATA}"))
    assert "attachment:N" in message.text and fake.requests == []


def test_a_prompt_template_gets_the_names_too():
    model = ScriptedModel(script=lambda messages: AIMessage(messages[0].text))
    chain = sume_model(ChatPromptTemplate([("placeholder", "{messages}")]) | model)
    reply = chain.invoke({"messages": [HumanMessage(["Animate this", block()])]})
    assert "[attachment:1]" in reply.text


def test_calls_side_by_side_share_one_upload(chat, fake):
    """A file that no call names is not sent anywhere."""
    fake.faults.delay(0.1, on="/v1/files/generate-upload-url")
    calls = [image(prompt=f"Style {n}", image_urls=[URL, "attachment:2"]) for n in range(4)]
    send(chat, [block(DOG), block()], calls)
    [upload] = fake.uploads
    assert upload.sha256 == sha256(CAT)
    assert [charge.body["image_urls"] for charge in fake.charges] == [[URL, upload.public_url]] * 4


def test_the_same_call_for_an_edited_photo_is_bought(chat, fake):
    """The message keeps its id and its words, and `attachment:1` is now another file."""
    call = {"prompt": "It moves", "image_url": "attachment:1"}
    send(chat, [block()], video(**call), id="message-1")
    start = list(chat.graph.get_state_history(chat.config))[-1].config
    send(chat, [block(DOG)], video(**call), id="message-1", config=start)
    assert [c.body["image_url"] for c in fake.charges] == [u.public_url for u in fake.uploads]
    assert [upload.sha256 for upload in fake.uploads] == [sha256(CAT), sha256(DOG)]


@pytest.mark.parametrize("way", ["node", "agent"])
def test_the_model_sees_each_name_beside_its_file(chat, fake):
    """They count across messages, and skip other blocks. The state keeps what the user sent."""
    seen, reply = [], chat.model.script
    chat.model.script = lambda messages: seen.append(messages) or reply(messages)
    pdf, sound = block(b"%PDF", "file", "application/pdf"), block(b"RIFF", "audio", "audio/wav")
    send(chat, [block(DOG), pdf])
    send(chat, [sound, block()], video(audio_url="attachment:2", image_url="attachment:3"))
    one, two, three = ({"type": "text", "text": f"[attachment:{n}]"} for n in (1, 2, 3))
    assert [m.content[1:] for m in seen[-1] if m.type == "human"] == [
        [one, block(DOG), pdf],
        [two, sound, three, block()],
    ]
    assert {upload.sha256 for upload in fake.uploads} == {sha256(b"RIFF"), sha256(CAT)}
    assert "[attachment" not in str(chat.state["messages"])


def test_a_model_that_sees_only_the_last_message_gets_the_right_number():
    """The tools count in the state, so the label does too."""
    model = sume_model(ScriptedModel(script=lambda messages: AIMessage(messages[0].text)))
    builder = StateGraph(SumeState)
    builder.add_node("model", lambda state: {"messages": model.invoke(state["messages"][-1:])})
    graph = builder.add_edge(START, "model").compile()
    state = graph.invoke({"messages": [HumanMessage([block(DOG)]), HumanMessage([block()])]})
    assert state["messages"][-1].text == "[attachment:2]"


@one_way
@pytest.mark.parametrize(
    "given",
    [
        {"type": "image", "source_type": "base64", "data": DATA, "mime_type": "image/png"},
        {"type": "image", "data": DATA, "mimeType": " Image/PNG"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{DATA}\n"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"type": "media", "mime_type": "image/png", "data": CAT},
        block() | {"type": "file"},
        block() | {"base64": base64.encodebytes(CAT).decode().replace("\n", "\r\n")},
        block() | {"base64": base64.urlsafe_b64encode(CAT).decode().rstrip("=")},
    ],
)
def test_every_common_form_of_a_block_gives_the_same_bytes(chat, fake, given):
    send(chat, [given], video(image_url="attachment:1"))
    assert [(u.sha256, u.content_type) for u in fake.uploads] == [(sha256(CAT), "image/png")]


@one_way
@pytest.mark.parametrize(
    "given", [{"type": "image", "url": URL}, {"type": "image_url", "image_url": f" {URL}"}]
)
def test_an_https_url_is_passed_on(chat, fake, given):
    """A prompt that looks like a reference stays text."""
    send(chat, [given], video(prompt="attachment:1", image_url="attachment:1"))
    [body] = [charge.body for charge in fake.charges]
    assert (body["image_url"], body["prompt"], fake.uploads) == (URL, "attachment:1", [])


@one_way
@pytest.mark.parametrize(
    ("blocks", "reference", "words"),
    [
        ([], "attachment:1", "attached: nothing"),
        ([block()], "attachment:2", "attached: attachment:1 (image)"),
        ([block()], "attachment:0", "attachment:0 is not one"),
        ([block()], "attachment:cat.png", "attachment:cat.png is not one"),
        ([block(CAT, "audio", "audio/wav")], "attachment:1", "needs an attached image"),
        ([block(CAT, "image", "text/html")], "attachment:1", "'text/html'"),
        ([block() | {"base64": "not base64!"}], "attachment:1", "not valid base64"),
        ([block() | {"base64": "é" * 4}], "attachment:1", "not valid base64"),
        ([block() | {"base64": " "}], "attachment:1", "not valid base64"),
        ([{"type": "image", "file_id": "file-1"}], "attachment:1", "no content and no https URL"),
        ([block(bytes(1_000_003))], "attachment:1", "larger than 1 MB"),
    ],
)
def test_a_file_that_cannot_be_used_buys_nothing(chat, fake, monkeypatch, blocks, reference, words):
    """The model is told the cause and what to do, and its other call goes ahead."""
    monkeypatch.setattr(attachments, "MAX_MEGABYTES", 1)
    bad, good = send(chat, blocks, [video(image_url=reference), image()])
    assert words in bad.text and "the user for" in bad.text
    assert (bad.status, good.status, len(fake.charges), fake.uploads) == ("error", "success", 1, [])


@one_way
def test_a_file_that_sume_refuses_is_reported_to_the_model(chat, fake):
    fake.faults.error("asset_too_large", status=413, on="/v1/files/generate-upload-url")
    [message] = send(chat, [block()], video(image_url="attachment:1"))
    assert "attachment:1 cannot be used" in message.text and fake.charges == []


@one_way
def test_nothing_makes_the_server_read_a_local_file(chat, fake, tmp_path):
    """Neither an argument nor a block, however it spells the path."""
    (path := tmp_path / "private.png").write_bytes(DOG)
    names = [str(path), path.as_uri(), f"attachment:{path}"]
    blocks = [{"type": "image", "url": name, "mime_type": "image/png"} for name in names]
    blocks += [block() | {"base64": str(path)}, {"type": "image", "path": str(path)}]
    references = [f"attachment:{number + 1}" for number in range(len(blocks))]
    told = send(chat, blocks, [video(image_url=name) for name in (*references, *names)])
    assert [message.status for message in told[: len(blocks)]] == ["error"] * len(blocks)
    assert not [request for request in fake.requests if "upload" in request.path]


def test_the_question_shows_the_uploaded_file(make_chat, fake):
    """The yes is for that file, which is not uploaded again."""
    chat = make_chat(approve_above_usd=0)
    send(chat, [block()], video(image_url="attachment:1"))
    [action] = chat.questions[0]["action_requests"]
    chat.resume({"decisions": [{"type": "approve"}]})
    [upload], [charge] = fake.uploads, fake.charges
    assert action["args"]["image_url"] == charge.body["image_url"] == upload.public_url


def test_a_subagent_can_use_what_the_user_attached(client, fake):
    """Its own messages hold only the brief."""

    def calling(call):
        def script(messages):
            return AIMessage("", tool_calls=[call] if messages[-1].type == "human" else [])

        return ScriptedModel(script=script)

    middleware = SumeMiddleware(client, generation_spend_cap_usd=2)
    subagent = create_agent(calling(video(image_url="attachment:1")), middleware=[middleware])

    @tool
    def task() -> str:
        """Hand the work to the subagent."""
        return subagent.invoke({"messages": ["Animate the photo"]})["messages"][-1].text

    supervisor = create_agent(calling(tool_call("task")), [task])
    supervisor.invoke({"messages": [HumanMessage([block()])]}, {"configurable": {"thread_id": "1"}})
    assert [c.body["image_url"] for c in fake.charges] == [fake.uploads[0].public_url]
