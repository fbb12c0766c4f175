"""`with_options`, and copies of a client."""

import copy
import pickle
from decimal import Decimal

import pytest

from sume_client import Budget, BudgetExceededError, InputError
from tests.support.orders import video


def test_a_view_adds_budgets_and_merges_tags_and_headers(fake, connect):
    """The client itself keeps its own options, even for methods that it has already used."""
    everyone, acme = Budget("everyone", 10, per="day"), Budget("acme", 1, per="month")
    sume = connect(budgets=[everyone], tags={"app": "shop"}, default_headers={"x-a": "1"})
    video(sume, take=1)
    view = sume.with_options(budgets=[acme], tags={"tenant": "acme"}, default_headers={"x-b": "2"})
    claim = sume.ledger.find(video(view).id)
    assert (claim.tags, claim.model) == ({"app": "shop", "tenant": "acme"}, "kling-4")
    assert {"x-a", "x-b"} <= fake.submits[-1].headers.keys()

    with pytest.raises(BudgetExceededError) as caught:
        video(view, take=2)
    error = caught.value
    assert (error.budget, error.needed_usd) == ("acme", Decimal("0.8"))
    assert (error.remaining_usd, error.resets_at.day) == (Decimal("0.2"), 1)

    assert sume.ledger.find(video(sume, take=2).id).tags == {"app": "shop"}
    assert "x-b" not in fake.submits[-1].headers
    assert sume.ledger.spend(everyone).total_usd == Decimal("2.4")


def test_options_are_not_part_of_the_key(fake, sume):
    """A repeat under other budgets and tags is free, and does not count in them."""
    first = video(sume)
    budget = Budget("late", 0)
    assert video(sume.with_options(budgets=[budget], tags={"a": "b"})).id == first.id
    assert (sume.ledger.spend(budget).total_usd, len(fake.submits)) == (0, 1)


def test_a_view_shares_connections_and_does_not_close_them(fake, connect, socket_options):
    """So `with client.with_options(...)` in one request cannot break another request."""
    sume = connect(**socket_options)
    view = sume.with_options(timeout=5)
    video(view)
    closed = []
    sume._session.ledger.store.close = lambda: closed.append(True)
    view.close()
    assert closed == [] and view._session.async_runner is sume._session.async_runner


@pytest.mark.parametrize(
    "options",
    [
        {"budgets": [Budget("all", 1, per="month")]},
        {"budgets": ["all"]},
        {"tags": {"a": "b" * 1000}},
        {"default_headers": {"x-a": "1\r\nx-b: 2"}},
        {"timeout": 0},
        {"max_retries": -1},
    ],
)
def test_a_bad_option_is_refused_at_once(connect, options):
    """The first is one budget name with two periods."""
    with pytest.raises(InputError):
        connect(budgets=[Budget("all", 1, per="day")]).with_options(**options)


def test_a_deep_copy_is_the_same_client(fake):
    """A real copy would have its own memory ledger. Pickling is refused, because of the key."""
    sume = fake.client()
    assert copy.deepcopy({"client": sume})["client"] is sume
    with pytest.raises(InputError, match="pickled"):
        pickle.dumps(sume)
