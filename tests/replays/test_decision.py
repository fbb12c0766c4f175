"""The pure decision, row by row and column by column, against the table in the manual."""

import re

import pytest

from sume_client import Claim
from sume_client.overrides.tools.decision import Branch, Known, Wish, decide
from tests.support.environments import ROOT

REQUEST = {
    "names": ["message-1"],
    "aliases": [],
    "id": None,
    "text": "text",
    "history": "history",
    "words": "words",
    "payer": ["acme"],
    "thread": "thread-1",
    "step": 9,
}
PROMPT = "a red cup on a table, soft light"
COLUMNS = [PROMPT, "soft light, a red cup on a desk", "a blue cup on a table, soft light", "a boat"]


def entry(prompt, holder, path=("@fork", "task"), input="input", **request):
    return {
        "key": f"{prompt} 0",
        "take": 0,
        "tool": "video",
        "arguments": {"prompt": prompt},
        "wording": f"{prompt} 0",
        "slot": holder,
        "request": REQUEST | request,
        "input": input,
        "holder": holder,
        "path": list(path),
        "callers": [],
        "waits": True,
        "reused": False,
        "declined": [],
    }


def outcomes(claim=None, record=None, **earlier):
    """Return what a call in each column gets, given one earlier purchase."""
    old = entry(PROMPT, "earlier", **{"path": ["@first", "task"]} | earlier)
    fields = dict.fromkeys(["key", "sent_key", "digest", "route", "take", "fingerprint"], "")
    ended = {"state": "accepted", "job_id": "job_1", "job_status": "completed", "cost_micros": 1}
    claims = {old["key"]: Claim(**fields, business_id=None, **ended | (claim or {}))}
    records = {old["key"]: {"turn": "now", **record}} if record else {}
    branch = Branch(records, "now", first_step=8, text="A red or blue cup")
    for prompt in COLUMNS:
        wish = Wish(entry(prompt, "call"), lambda take, prompt=prompt: f"{prompt} {take}")
        got = decide({0: wish}, Known([old], claims), branch).outcomes[0]
        yield "Ask" if isinstance(got, list) else "Reuse" if got["key"] == old["key"] else "Buy"


ANOTHER_MESSAGE = {"names": ["message-0"], "words": "other words"}
ANOTHER_THREAD = {"names": ["message-0"], "thread": "thread-0"}
ROWS = {
    "Made for this request, from the same input": {},
    "Made for this request, from other input": {"input": "other"},
    "Paid for in an earlier turn that failed, or never delivered": {
        **ANOTHER_MESSAGE,
        "step": 3,
        "claim": {"state": "open", "job_id": None, "job_status": None},
    },
    "Submitted in this turn, and still running": {"record": {"status": "pending"}},
    "Made for the same words and input in another thread": ANOTHER_THREAD,
    "Made from an edited call, or from other input in another thread": ANOTHER_THREAD
    | {"input": "other"},
}


def test_the_table_in_the_manual_is_what_the_tools_do():
    manual = (ROOT / "docs" / "replays.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \|((?: (?:Reuse|Ask|Buy) \|){4})$", manual, re.MULTILINE)
    table = {title: re.findall(r"\w+", cells) for title, cells in rows}
    assert table == {title: list(outcomes(**facts)) for title, facts in ROWS.items()}


@pytest.mark.parametrize(
    "facts",
    [
        {"record": {"status": "completed"}},
        {**ANOTHER_MESSAGE, "step": 3},
        ANOTHER_MESSAGE,
        {"path": ["@fork", "another task"]},
        {"payer": ["globex"]},
        {"claim": {"job_status": "failed", "cost_micros": 0}},
    ],
    ids=["received", "delivered", "edited", "a neighbour's", "another customer's", "refunded"],
)
def test_a_purchase_outside_the_table_is_never_reused_or_shown(facts):
    assert list(outcomes(**facts)) == ["Buy"] * 4
