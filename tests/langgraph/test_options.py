"""The options that choose what a model may do."""

import asyncio
import copy

import pytest
from blockbuster import blockbuster_ctx
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage

from sume_client import Budget, InputError
from sume_client.langgraph import SumeMiddleware, sume_tools
from sume_client.overrides.demo.model import ScriptedModel
from tests.langgraph.calls import get_result, ids, image, run, video

HOOK = "https://shop.example/hook"


def names(client, **options):
    return [tool.name for tool in sume_tools(client, generation_spend_cap_usd=2, **options)]


def test_tools_chooses_the_tools(client):
    """The default is the released four. Names may be typed loosely, and repeated."""
    paid = ["sume_agent_completion", "sume_generate_image", "sume_generate_video"]
    assert names(client) == [*paid, "sume_get_result"]
    chosen = [" Sume_List_Models", "sume_generate_image", "sume_list_models"]
    assert names(client, tools=chosen) == ["sume_list_models", "sume_generate_image"]
    assert "sume_generate_video" not in names(client, models=["flux-2-pro"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": "sume_get_result"}, "must be a list"),
        ({"tools": ["sume_generate_audio"]}, "'sume_list_models', not 'sume_generate_audio'"),
        ({"tools": ["sume_generate_video"], "models": ["flux-2-pro"]}, "runs none of the models"),
        ({"on_reword": True}, "on_reword must be 'reuse' or 'buy'"),
        ({"result_scope": "thread"}, "result_scope must be"),
        ({"wait": 60}, "wait_timeout"),
        ({"fixed": {"webhok_url": HOOK}}, "No tool has the field webhok_url"),
        ({"fixed": ["webhook_url"]}, "fixed must be a dict"),
        ({"budgets": [500]}, "Budget"),
        ({"tags": ["acme"]}, "tags"),
    ],
)
def test_a_bad_option_is_refused_at_once(client, options, cause):
    """The error names the option and what it takes."""
    with pytest.raises(InputError, match=cause):
        SumeMiddleware(client, generation_spend_cap_usd=2, **options)


def test_models_is_enforced(make_chat, fake):
    """A model outside the list is refused with the allowed ones, and nothing is sent for it."""
    refused, bought = make_chat(models=["flux-2-pro"]).turn([image(), image(model="flux-2-pro")])
    assert (refused.status, bought.status) == ("error", "success")
    assert "flux-2-pro" in refused.text and len(fake.submits) == 1


def test_budgets_and_tags_can_depend_on_the_state(make_chat, client, fake):
    """Each tenant spends from its own budget, and the refusal shows the model no amount."""
    chat = make_chat(
        budgets=lambda state: [Budget(f"tenant:{state['business_id'][0]}", 3.21)],
        tags=lambda state: {"tenant": state["business_id"][0]},
    )
    told = [chat.turn(run(), business_id=order)[0] for order in ("a1", "a2", "b1")]
    assert [message.status for message in told] == ["success", "error", "success"]
    assert "budget" in told[1].text and not any(map(str.isdigit, told[1].text))
    assert [claim.business_id for claim in client.ledger.claims(tags={"tenant": "b"})] == ["b1"]


@pytest.mark.parametrize("way", ["agent"])
def test_a_list_of_budgets_is_shared_by_all_tools(make_chat, client, fake):
    """The list may be an iterator. It adds to the budgets and tags of the client."""
    budget, sume = Budget("shop", 2.5), client.with_options(tags={"service": "shop"})
    chat = make_chat(sume=sume, budgets=iter([budget]), tags={"tenant": "acme"})
    assert [message.status for message in chat.turn(run(), video())] == ["success", "error"]
    assert [c.tags for c in client.ledger.claims()] == [{"service": "shop", "tenant": "acme"}]


def test_fixed_goes_to_each_tool_that_has_the_field(make_chat, fake):
    """A run has no `webhook_url` field, so it is sent none."""
    make_chat(fixed={"webhook_url": HOOK}).turn(image(), video(), run())
    assert [charge.body.get("webhook_url") for charge in fake.charges] == [HOOK, HOOK, None]


@pytest.mark.parametrize("way", ["node"])
def test_takes_still_count_after_ignore_in_key_is_turned_on(make_chat, fake, sqlite_ledger):
    """The thread's records have the old keys, and a new turn still buys a new take."""
    for options in ({}, {"ignore_in_key": {"webhook_url"}}, {"ignore_in_key": {"webhook_url"}}):
        with fake.client(ledger=sqlite_ledger, **options) as sume:
            told = make_chat(sume=sume, fixed={"webhook_url": HOOK}).turn(image())
        assert ids(told) == [fake.charges[-1].id]
    assert len(fake.charges) == 3


@pytest.mark.parametrize("scope", ["workspace", "business_id"])
def test_result_scope_hides_other_orders_jobs(make_chat, client, fake, scope):
    """With "business_id", another order's job looks like a job that does not exist."""
    terms = {**image()["args"], "generation_spend_cap_usd": 1}
    ours, theirs = (client.image_router.generate(**terms, business_id=f"order-{n}") for n in (1, 2))
    asked = [ours.id, theirs.id, "job_x"]
    own, other, missing = make_chat(result_scope=scope).turn([get_result(id_) for id_ in asked])
    assert own.status == "success"
    is_hidden = other.text.replace(theirs.id, "job_x") == missing.text
    assert is_hidden == (scope == "business_id")


def test_result_scope_follows_the_business_id_within_a_thread(make_chat, fake):
    """The thread has the record of a run, but it now serves another order."""
    chat = make_chat(result_scope="business_id")
    [bought] = ids(chat.turn(run(), business_id="a"))
    told = [chat.turn(get_result(bought), business_id=order)[0] for order in "ab"]
    assert [message.status for message in told] == ["success", "error"]


def test_a_deep_copy_shares_the_ledger(blank_chat, client, fake):
    """Copies of the middleware and of the tools buy through the same client."""
    middleware = SumeMiddleware(client, generation_spend_cap_usd=2, approve_above_usd=5)
    blank_chat.graph = create_agent(blank_chat.model, middleware=[copy.deepcopy(middleware)])
    blank_chat.turn(run())
    tool = copy.deepcopy(sume_tools(client, generation_spend_cap_usd=2))[0]
    assert tool.invoke(run(), blank_chat.config).artifact["id"] == fake.charges[0].id
    assert len(fake.submits) == 1


@pytest.mark.parametrize("flavour", ["async"])
def test_nothing_blocks_the_event_loop(make_chat, fake, socket_options, sqlite_ledger):
    """`langgraph dev` raises on blocking calls. A first purchase on a SQLite ledger makes none."""
    sume = fake.async_client(**socket_options, ledger=sqlite_ledger)
    chat = make_chat(sume=sume, marks=True, approve_above_usd=5)
    chat.steps = [[run(), image()]]

    async def ask():
        with blockbuster_ctx():
            await chat.graph.ainvoke({"messages": [HumanMessage("Please")]}, chat.config)
        await sume.close()

    asyncio.run(ask())
    assert len(fake.charges) == 2


async def test_a_subclasss_sync_guard_is_not_skipped_under_ainvoke(fake):
    """LangChain refuses the run, as it does for any middleware that lacks the async hook."""

    class Guarded(SumeMiddleware):
        def wrap_tool_call(self, request, handler):
            raise PermissionError

    middleware = Guarded(fake.client(), generation_spend_cap_usd=2)
    agent = create_agent(ScriptedModel(), middleware=[middleware])
    with pytest.raises(NotImplementedError, match="awrap_tool_call"):
        await agent.ainvoke({"messages": [HumanMessage("A cup")], "business_id": "order"})
    assert fake.charges == []
