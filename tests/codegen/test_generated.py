"""The client that is generated from the awkward document, used as a program would use it."""

import inspect
import json
import re
from functools import partial
from types import SimpleNamespace
from typing import Literal, get_args, get_type_hints

import httpx
import jsonschema
import openapi_spec_validator
import pytest

from codegen import layout
from codegen.document import operations
from codegen.errors import CodegenError
from tests.codegen.awkward import CLASHING, FREE_WRITES, HOSTILE, awkward
from tests.codegen.documents import STRING, document, merge, obj, operation
from tests.codegen.projects import Project
from tests.runtime.unsendable import UNSENDABLE

RECEIPT = {"data": {"job": {"id": "job_1"}, "status_url": "https://sume.test/v1/jobs/job_1/status"}}
#: mypy --strict fails on an `ignore` that is not needed.
PROGRAM = """
from typing import assert_type
from sume_client import AsyncReceipt, AsyncSume, Receipt, Sume

def use(sume: Sume) -> None:
    assert_type(sume.speech.speak(text="a", generation_spend_cap_usd=1), Receipt)
    sume.speech.speak(text="a", paid=False).url
    sume.speech.speak(text="a")  # type: ignore[call-overload]
    sume.speech.speak(text="a", paid=False, take=1)  # type: ignore[call-overload]
    sume.quote(sume.speech.speak, text="a", generation_spend_cap_usd=1)
    sume.drafts.update(id="a", title=None, parts=[{"id": "b", "title": None}])

async def use_async(sume: AsyncSume) -> None:
    assert_type(await sume.speech.speak(text="a", generation_spend_cap_usd=1), AsyncReceipt)
    (await sume.speech.speak(text="a", paid=False)).url
"""


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("awkward"))
    overlay = project.root / "codegen" / "overlay.yaml"
    rules = "".join(f"  {route}: {{paid: false}}\n" for route in FREE_WRITES)
    overlay.write_text(overlay.read_text().replace("\nrules:\n", f"\nrules:\n{rules}"))
    report = project.regenerate(awkward())
    with project.imported() as package:
        yield SimpleNamespace(project=project, report=report, package=package)


class Server:
    """Answers with `replies` in turn, and keeps what it was sent."""

    def __init__(self):
        self.replies, self.requests = [], []

    def __call__(self, request):
        request.read()
        self.requests.append(request)
        reply = self.replies.pop(0) if self.replies else httpx.Response(200)
        return reply if isinstance(reply, httpx.Response) else httpx.Response(200, json=reply)

    def connect(self, cls):
        transport = httpx.MockTransport(self)
        return cls(api_key="sume_live_x", base_url="https://sume.test", transport=transport)

    @property
    def last(self):
        return self.requests[-1]


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def sume(generated, server):
    with server.connect(generated.package.Sume) as client:
        yield client


def test_no_operation_is_lost(generated):
    """Every operation, with the overlay's additions, is in the table of routes."""
    from sume_client._routes import ROUTES

    spec = generated.project.tree.overlay().apply(awkward())
    assert len(ROUTES) == len(list(operations(spec)))


@pytest.mark.slow
def test_the_output_is_clean(generated):
    """It passes mypy --strict and ruff, and so does a program that uses its overloads."""
    generated.project.passes("-m", "ruff", "check", "sume_client")
    generated.project.passes("-m", "ruff", "format", "--check", "sume_client")
    (generated.project.root / "program.py").write_text(PROGRAM)
    generated.project.passes("-m", "mypy", "--strict", "-p", "sume_client", "-m", "program")


def test_the_normalized_document_is_valid_openapi(generated):
    """However wrong the upstream document was."""
    content = generated.project.tree.read(layout.FILE)
    # Some of the validator's backends cannot read a lone surrogate.
    openapi_spec_validator.validate(json.loads(content.replace(rb"\ud800", b"?")))


def test_a_second_run_changes_nothing(generated):
    """The lock that a run writes gives the same names and bytes when it is read back."""
    generated.project.passes("-m", "codegen", "--offline", "--check")


def test_clashing_operation_ids_and_schema_names_lose_nothing(sume, server):
    """`getJob` and `get_job`, and `Response` and `response`, do not overwrite each other."""
    server.replies = [[], {"d": "text"}, {"d": 1}]
    assert sume.pets.list() == []
    first, second = sume.pets.get(id="a"), sume.pets.get_2(name="b")
    assert (first.d, second.d) == ("text", 1)
    assert type(first) is not type(second)


def test_a_discriminator_picks_the_variant(generated, sume, server):
    """Variants with the same fields are told apart, and an unknown one is mistaken for neither."""
    models = generated.package.models
    server.replies = [[{"kind": "Dog"}, {"kind": "cat"}, {"kind": "newt", "legs": 4}]]
    dog, cat, newt = sume.pets.list()
    assert (type(dog), type(cat)) == (models.PetsListReplyItemDog, models.PetsListReplyItemCat)
    assert not isinstance(newt, type(dog) | type(cat))
    assert (newt.kind, newt.legs) == ("newt", 4)


def test_a_model_can_hold_itself(sume, server):
    """A model that holds itself goes out as dicts and comes back as models."""
    server.replies = [{"children": [{"parent": {"parent": None}}]}]
    node = sume.nodes.create(children=[{"children": []}])
    assert json.loads(server.last.content) == {"children": [{"children": []}]}
    assert type(node.children[0].parent) is type(node)


def test_a_mistake_affects_only_its_own_field(generated, sume, server):
    """The fields beside one that cannot be typed keep their models, and the report names it."""
    server.replies = [
        {"fine": {"n": 1}, "dangling": {"n": 2}, "keyed": {"a": {"b": {"kind": "c"}}}}
    ]
    reply = sume.loose.get()
    assert (reply.fine.n, reply.dangling, reply.keyed["a"]["b"].kind) == (1, {"n": 2}, "c")
    listed = re.findall(r"`GET /v1/loose reply\.(\S+)`: plain JSON", generated.report)
    assert listed == ["json[]", "loop", "dangling", "odd", "never"]


def test_every_clashing_argument_is_sent(sume, server):
    """Each field has an argument of its own, and none is taken for a per-call argument."""
    names = set(inspect.signature(sume.names.create).parameters)
    names -= {"timeout", "extra_body", "timeout_2", "foo_bar_4", "nested"}
    server.replies = [{}]
    sume.names.create(**{name: [name] for name in names}, timeout_2="q", foo_bar_4="h", timeout=3)
    body = json.loads(server.last.content)
    assert set(body) == {"", *CLASHING}
    assert [body[name] for name in ("class", "take", "foo_bar", "fooBar", "3d")] == [
        ["class_"],
        ["take_"],
        ["foo_bar"],
        ["foo_bar_2"],
        ["field_3d"],
    ]
    assert (server.last.url.params["timeout"], server.last.headers["fooBar"]) == ("q", "h")
    assert server.last.extensions["timeout"]["read"] == 3


def test_every_clashing_field_survives_a_reply(sume, server):
    """No field's name breaks the model or hides another."""
    server.replies = [data := {name: [name] for name in ["", *CLASHING]}]
    reply = sume.names.create()
    assert reply.to_dict() == data
    assert (reply.from_, reply.to_dict_, reply.d) == (["from"], ["to_dict"], ["d"])
    assert reply.additional_properties == {}


def test_hostile_text_stays_text(generated, sume, server):
    """Enum values and field names come through unchanged, and descriptions as docstrings."""
    from sume_client import _snapshot

    choices, *_ = get_args(get_type_hints(sume.hostile.create)["choice"])
    assert set(get_args(choices)) == set(HOSTILE)
    assert 'raise SystemExit("ran")' in sume.hostile.create.__doc__
    assert HOSTILE[:2] == (_snapshot.TITLE, _snapshot.VERSION)
    data = {text: text for text in HOSTILE}
    server.replies = [httpx.Response(200, content=json.dumps(data))]
    reply = sume.hostile.create()
    assert (reply.to_dict(), reply.additional_properties) == (data, {})


def test_hostile_text_opens_nothing_in_markdown(generated):
    """A description cannot put a code block, which the docs' tests would run, in the reference."""
    reference = (generated.project.root / "docs" / "reference.md").read_text(encoding="utf-8")
    assert "raise SystemExit" in reference
    for text in (reference, generated.report):
        assert not re.search(r"(?m)^```(?!py$|$)|```.*SystemExit", text)
        assert not re.search(r"(?<!\\)<script", re.sub(r"(?<!\\)`[^`\n]*`", "", text))


def test_enum_values_that_differ_in_case_are_all_kept(sume):
    """They stay two values."""
    sizes, *_ = get_args(get_type_hints(sume.sizes.create)["size"])
    assert sizes == Literal["4K", "4k", "19.5:9", "auto-", "sume/auto"]


def test_a_body_with_no_fields_is_one_argument(sume, server):
    """A plain value is passed whole, an optional body can be left out, and a required one is {}."""
    sume.plain.create(body=7)
    sume.plain.create()
    sume.free.create()
    sume.free.create(body={"a": 1}, extra_body={"b": 2})
    assert [each.content for each in server.requests] == [b"7", b"", b"{}", b'{"a":1,"b":2}']


def test_a_union_of_objects_as_a_body(sume, server):
    """Its fields are keywords, and only those that every variant needs are required."""
    sume.either.create(a=1)
    assert server.last.content == b'{"a":1}'
    with pytest.raises(TypeError, match="'a'"):
        sume.either.create(b="x")


def test_multipart_form_and_binary_bodies_are_encoded(sume, server):
    """Each goes out in its own media type."""
    sume.forms.multipart(file=("cup.png", b"\x89PNG", "image/png"), note="hi")
    sume.forms.encoded(a="b c")
    sume.blobs.replace("b1", content=b"\x00\xff")
    multipart, form, binary = server.requests
    assert b'filename="cup.png"\r\nContent-Type: image/png\r\n\r\n\x89PNG' in multipart.content
    assert b'name="note"\r\n\r\nhi' in multipart.content
    assert form.content == b"a=b%20c"
    assert (binary.headers["content-type"], binary.content) == ("image/png", b"\x00\xff")


def test_a_reply_that_is_not_json_is_read_as_declared(sume, server):
    """Bytes stream, text is a string, and an empty reply is `None`."""
    server.replies = [
        httpx.Response(200, content=iter([b"ab", b"cd"])),
        httpx.Response(200, text="é"),
    ]
    assert b"".join(sume.blobs.get("b1")) == b"abcd"
    assert server.last.headers["accept"] == "video/mp4"
    assert sume.blobs.caption("b1") == "é"
    server.replies = [httpx.Response(204), httpx.Response(204), {"kind": "cat"}]
    assert sume.pets.delete("a") is None
    assert sume.pets.replace("a") is None
    assert sume.pets.replace("a").kind == "cat"


def test_each_parameter_is_written_in_its_style(sume, server):
    """Each is written as the document asks, and credentials are never arguments."""
    sume.search.get(
        many=["a", "b"],
        joined=[1, 2],
        deep={"a": "x"},
        spread={"b": "y"},
        filter={"c": 1},
        x_tags=["p", "q"],
        theme="dark; a=b",
    )
    assert sorted(server.last.url.params.multi_items()) == [
        ("b", "y"),
        ("deep[a]", "x"),
        ("filter", '{"c":1}'),
        ("joined", "1,2"),
        ("many", "a"),
        ("many", "b"),
    ]
    assert server.last.headers["x-tags"] == "p,q"
    assert server.last.headers["cookie"] == "theme=dark%3B%20a%3Db"
    sume.search.get()
    assert (server.last.url.query, "cookie" in server.last.headers) == (b"", False)


def test_odd_paths_get_working_methods(sume, server):
    """Keywords, hand-written members, repeated placeholders and written-in queries all work."""
    sume.close_.get()
    sume.async_.jobs.import_()
    sume.twice.get("a", "b")
    sume.search.kind_saved(kind="saved")
    sume.root.get()
    assert [each.url.raw_path.decode() for each in server.requests] == [
        "/v1/close",
        "/v1/async/jobs/import",
        "/v1/twice/a/b",
        "/v1/search?kind=saved",
        "/",
    ]


def test_an_operation_cannot_name_another_host(generated, sume, server):
    """The API key goes only to the base URL, and the report says so."""
    sume.close_.get()
    assert server.last.url.host == "sume.test"
    assert "`GET /v1/close`: it names servers of its own" in generated.report


async def test_any_cursor_list_is_followed(generated, sume, server):
    """A route that the overlay does not know is paged by its pattern, sync and async."""
    first = {"data": {"formats": [{"id": "a"}], "next_cursor": "a"}}
    server.replies = [first, {"data": {"formats": [{"id": "b"}]}}] * 2
    assert [each.id for each in sume.formats.list()] == ["a", "b"]
    async with server.connect(generated.package.AsyncSume) as client:
        assert [each.id async for each in client.formats.list()] == ["a", "b"]
    assert server.last.url.params["starting_after"] == "a"


def test_a_new_paid_route_is_guarded(generated, sume, server):
    """With no hand edit it needs a cap, is checked against the estimate, and gets a key."""
    with pytest.raises(TypeError, match="generation_spend_cap_usd"):
        sume.music_router.generate(model="m")
    estimate = {"data": {"usd": "2.00", "usd_micros": 2_000_000}}
    server.replies = [estimate, estimate, RECEIPT]
    with pytest.raises(generated.package.SpendCapError):
        sume.music_router.generate(model="m", generation_spend_cap_usd=1)
    assert [each.url.path for each in server.requests] == ["/v1/open/estimate"]
    receipt = sume.music_router.generate(model="m", generation_spend_cap_usd=3)
    assert server.last.headers["idempotency-key"] == receipt.idempotency_key
    assert server.last.content == b'{"model":"m"}'


def test_a_new_route_with_the_cap_field_is_sent_it(sume, server):
    """The cap goes in the body once, and a field called `take` is not our `take`."""
    server.replies = [RECEIPT]
    sume.formats.runs.create("f1", take_=5, take=1, generation_spend_cap_usd=2)
    assert json.loads(server.last.content) == {"generation_spend_cap_usd": 2, "take": 5}


def test_the_tools_schemas_match_the_methods(generated, sume):
    """Each paid method has a valid schema whose properties are its own keyword names."""
    from sume_client._routes import ROUTES

    tools = json.loads((generated.project.root / "sume_client" / "_arguments.json").read_bytes())
    assert len(tools) == sum(route.paid for route in ROUTES)
    for tool in tools.values():
        jsonschema.Draft202012Validator.check_schema(tool["parameters"])
    assert list(tools["formats.runs.create"]["parameters"]["properties"]) == ["format", "take_"]
    image = tools["image_router.generate"]["parameters"]
    jsonschema.validate({"model": "newer-than-the-document", "prompt": "A cup"}, image)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"model": "m", "prompt": "p", "generation_spend_cap_usd": 9}, image)


@pytest.fixture(params=["Sume", "AsyncSume"])
async def either(request, generated, server):
    """Each client, with a function that gives the result of one of its calls."""

    async def result(value):
        return await value if inspect.isawaitable(value) else value

    client = server.connect(getattr(generated.package, request.param))
    yield client, result
    await result(client.close())


async def test_an_unknown_write_needs_a_cap_or_paid_false(generated, either, server):
    """As a method and through `request`, which do not take both either."""
    sume, result = either
    for call in (
        partial(sume.speech.speak, text="Hi"),
        partial(sume.voices.delete, "v1"),
        partial(sume.request, "POST", "/v1/speech/speak", json={"text": "Hi"}),
    ):
        with pytest.raises(generated.package.SpendCapError, match=r"cap_usd=.*or paid=False"):
            await result(call())
        with pytest.raises(generated.package.InputError, match="leave out paid=False"):
            await result(call(paid=False, generation_spend_cap_usd=1))
    assert server.requests == []


async def test_an_unknown_write_with_a_cap_is_bought_once(either, server):
    """`request` makes the same key as the method."""
    sume, result = either
    server.replies = [{"data": {"models": []}}, {"url": "u"}]
    options = {"generation_spend_cap_usd": 1, "allow_unpriced": True}
    receipt = await result(sume.speech.speak(text="Hi", **options))
    await result(sume.request("POST", "/v1/speech/speak", json={"text": "Hi"}, **options))
    (sent,) = (each for each in server.requests if each.url.path == "/v1/speech/speak")
    assert sent.headers["idempotency-key"] == receipt.idempotency_key


async def test_an_unknown_write_said_to_be_free_is_sent_each_time(either, server):
    """It has no key, and returns its reply."""
    sume, result = either
    server.replies = [{"url": "a"}, {"url": "b"}]
    assert (await result(sume.speech.speak(text="Hi", paid=False))).url == "a"
    free = sume.request("POST", "/v1/speech/speak", json={"text": "Hi"}, paid=False)
    assert await result(free) == {"url": "b"}
    assert not any("idempotency-key" in each.headers for each in server.requests)


def test_an_unknown_write_can_be_quoted_batched_adopted_and_given_to_an_agent(generated):
    from sume_client.langgraph import sume_tool
    from sume_client.testing import FakeSume

    fake = FakeSume()
    fake.add_route("/v1/speech/speak")
    options = {"generation_spend_cap_usd": 1, "allow_unpriced": True}
    with fake.client() as sume, fake.client() as other:
        speak = sume.speech.speak
        assert "Did you mean 'text'?" in sume.quote(speak, txet="Hi", **options).problems[0]
        (item,) = sume.batch(speak, [{"text": "Hi"}], **options)
        assert item.result.status == "completed"
        other.adopt(other.speech.speak, id=item.result.id, text="Ho", **options)
        assert other.speech.speak(text="Ho", **options).id == item.result.id
        assert list(sume_tool(speak, **options).args) == ["text", "another_take"]
        with pytest.raises(generated.package.SpendCapError):
            sume.adopt(speak, id=item.result.id, text="Ha")
        with pytest.raises(generated.package.InputError, match="'paid'"):
            sume.adopt(speak, id=item.result.id, text="Ha", paid=False, **options)
    assert len(fake.charges) == 1


def test_a_published_argument_called_paid_stops_an_unknown_write(project):
    """It would hide our own `paid=`. A new one is named `paid_`."""
    spec = merge(document({"POST /v1/bills": operation(body=obj(paid=STRING))}))
    project.regenerate(spec)
    lock = project.root / "codegen" / "names.lock"
    lock.write_text(lock.read_text().replace('"paid_"', '"paid"'))
    with pytest.raises(CodegenError, match="Give POST /v1/bills a rule"):
        project.regenerate(spec)


def test_none_leaves_out_an_optional_field_that_cannot_be_null(sume, server):
    """At any depth. A nullable, required, untyped or undeclared field keeps its null."""
    kept = {"id": None, "note": None, "anything": None, "metadata": {"title": None}}
    inner, sent = {**kept, "title": None, "other": None}, {**kept, "other": None}
    body = {**kept, "title": None, "parts": [{"parts": [inner]}], "by_name": {"title": inner}}
    sume.drafts.update(**body)
    sume.request("PATCH", "/v1/drafts", json=body)
    expected = {**kept, "parts": [{"parts": [sent]}], "by_name": {"title": sent}}
    assert [json.loads(each.content) for each in server.requests] == [expected] * 2


def test_none_leaves_out_parameters_parts_and_a_whole_body(sume, server):
    names = inspect.signature(sume.search.get).parameters
    for arguments in ({}, dict.fromkeys(names)):
        sume.search.get(**arguments)
    for arguments in ({"draft": {"id": "a"}}, {"draft": {"id": "a", "title": None}, "note": None}):
        sume.forms.multipart(**arguments)
    for arguments in ({}, {"body": None}):
        sume.plain.create(**arguments)
    sent = [(each.url, each.headers.raw, each.content) for each in server.requests]
    assert sent[0::2] == sent[1::2]


def test_extra_body_can_send_any_null(sume, server):
    """For a field that the document wrongly says cannot be null."""
    sume.drafts.update(id="a", extra_body={"title": None})
    assert server.last.content == b'{"id":"a","title":null}'


def test_a_content_media_type_makes_a_file_only_in_a_multipart_body(generated, sume):
    assert bytes in get_args(get_type_hints(sume.forms.multipart)["image"])
    assert get_type_hints(sume.sizes.create)["png"] == str | generated.package.Unset | None


@pytest.mark.parametrize("name", ["many", "joined", "deep", "spread", "filter", "x_tags", "theme"])
@pytest.mark.parametrize("value", UNSENDABLE.values(), ids=UNSENDABLE)
def test_a_parameter_of_any_style_refuses_what_cannot_be_sent(generated, sume, name, value):
    with pytest.raises(generated.package.InputError):
        sume.search.get(**{name: value})
