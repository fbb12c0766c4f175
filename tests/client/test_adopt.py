"""`adopt` names the purchase in a way that cannot collide with the method's own arguments."""

import pytest

from sume_client import InputError
from tests.support.orders import teaser


def test_a_run_is_adopted_from_what_resume_takes(fake, connect):
    run, sume = teaser(connect(), idempotency_key="old-key"), connect()
    create = sume.agent.completions.create
    order = {"instruction": "A mug", "generation_spend_cap_usd": 2}
    with pytest.raises(InputError, match="Name the job"):
        sume.adopt(create, **order)
    sume.adopt(create, {"run_id": run.id, "status_url": run.status_url}, **order)
    assert (create(**order).wait().id, len(fake.charges)) == (run.id, 1)
