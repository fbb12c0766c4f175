"""The table of the money rules."""

from dataclasses import replace

import pytest

from sume_client import AmbiguousRepeatError, Budget, IdempotencyConflictError, SpendCapError
from sume_client.overrides.client.paid_method import PaidMethod
from sume_client.overrides.ledger.records import PrunedClaim, Records
from sume_client.overrides.paid.prepare import prepare
from sume_client.overrides.paid.rules import Action, Price, decide

NOW, WINDOW = 1_000_000.0, 3300
AT_CAP, OVER_CAP = Price(1_000_000, "estimate"), Price(1_010_000, "estimate")
UNPRICED, UNAVAILABLE = Price(1_000_000, "unpriced"), SpendCapError("not just now")

OPEN = {"state": "open", "unknown_since": NOW - 1, "hold_micros": 800_000}
ACCEPTED = {"state": "accepted", "job_id": "job_1"}
OTHER_TENANT = {"tags": {"Tenant": "bolt"}}
OTHER_BUDGET = {"budget_periods": ["day/2026-01-01T00:00:00+00:00/bolt", "all/shared"]}

# The stored claim, the price, and then the action and its error.
TABLE = [
    (None, None, Action.PRICE, None),
    (None, AT_CAP, Action.BUY, None),
    (None, OVER_CAP, Action.REFUSE, SpendCapError),
    (None, UNPRICED, Action.REFUSE, SpendCapError),
    (None, UNAVAILABLE, Action.REFUSE, SpendCapError),
    ({"state": "refused", **OTHER_TENANT}, AT_CAP, Action.BUY, None),
    (ACCEPTED, None, Action.RETURN, None),
    (ACCEPTED, OVER_CAP, Action.RETURN, None),
    (ACCEPTED | {"job_status": "failed"}, None, Action.RETURN, None),
    (ACCEPTED | {"job_id": "", "reply": "{}"}, None, Action.LOOK, None),
    (ACCEPTED | {"details": {"mode": "1", "webhook_url": "2"}}, None, Action.RETURN, None),
    (ACCEPTED | {"details": {"metadata": "1"}}, None, Action.REFUSE, AmbiguousRepeatError),
    (ACCEPTED | OTHER_TENANT, None, Action.REFUSE, AmbiguousRepeatError),
    (ACCEPTED | OTHER_BUDGET, None, Action.REFUSE, AmbiguousRepeatError),
    (ACCEPTED | {"budget_periods": ["all/shared"], "tags": {}}, None, Action.RETURN, None),
    (ACCEPTED | {"digest": "other"}, None, Action.REFUSE, IdempotencyConflictError),
    (ACCEPTED | {"digest": "other"} | OTHER_TENANT, None, Action.REFUSE, AmbiguousRepeatError),
    (OPEN, None, Action.PRICE, None),
    (OPEN, AT_CAP, Action.RESEND, None),
    (OPEN, OVER_CAP, Action.LOOK, SpendCapError),
    (OPEN, UNPRICED, Action.LOOK, SpendCapError),
    (OPEN, UNAVAILABLE, Action.LOOK, SpendCapError),
    (OPEN | OTHER_BUDGET, AT_CAP, Action.REFUSE, AmbiguousRepeatError),
    (OPEN | {"senders": {"alive": NOW}}, AT_CAP, Action.WAIT, None),
    (OPEN | {"unknown_since": NOW - WINDOW + 1}, AT_CAP, Action.RESEND, None),
    (OPEN | {"unknown_since": NOW - WINDOW}, AT_CAP, Action.LOOK, None),
    (OPEN | {"fingerprint": "another API key"}, AT_CAP, Action.LOOK, None),
]


@pytest.fixture
def intent(fake):
    sume = fake.client(budgets=[Budget("acme", 9), Budget("shared", 9)], tags={"tenant": "acme"})
    method = PaidMethod(sume.video_router.generate)
    call = {"model": "kling-4", "generation_spend_cap_usd": 1, "business_id": "order"}
    return prepare(method.session, *method.build(call))


def records(intent, stored=None, pruned=None):
    claims = {intent.key: replace(intent.claim, **stored)} if stored else {}
    being_sent = frozenset(key for key, claim in claims.items() if claim.senders)
    return Records(NOW, claims, {intent.key: pruned} if pruned else {}, being_sent)


@pytest.mark.parametrize(("stored", "price", "action", "error"), TABLE)
def test_each_row_decides_as_the_table_says(intent, stored, price, action, error):
    decision = decide(intent, records(intent, stored), price)
    assert (decision.action, decision.error and type(decision.error)) == (action, error)
    assert bool(decision.to_store) == (action in (Action.BUY, Action.RESEND))
    assert action is not Action.REFUSE or decision.found is None


@pytest.mark.parametrize(("micros", "hold"), [(500_000, 800_000), (900_001, 910_000)])
def test_a_resend_holds_the_higher_price(intent, micros, hold):
    assert decide(intent, records(intent, OPEN), Price(micros, "cap")).to_store.hold_micros == hold


def test_a_route_without_idempotency_is_never_resent(intent):
    request = intent.request._replace(operation=intent.request.operation._replace(resendable=False))
    forms = [form._replace(request=request) for form in intent.forms]
    intent = intent._replace(forms=type(intent.forms)(*forms))
    assert decide(intent, records(intent, OPEN), AT_CAP).action is Action.LOOK


@pytest.mark.parametrize(("tenant", "action"), [("acme", Action.BUY), ("bolt", Action.REFUSE)])
def test_a_pruned_claim_still_knows_its_payer(intent, tenant, action):
    pruned = PrunedClaim("completed", {}, [], {"tenant": tenant})
    assert decide(intent, records(intent, pruned=pruned), AT_CAP).action is action
