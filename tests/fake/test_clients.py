from sume_client import AsyncSume, Sume
from sume_client.testing import FakeSume

TEASER = {"instruction": "A teaser", "generation_spend_cap_usd": 2}


def test_each_client_has_a_ledger_of_its_own():
    """A second client knows nothing of the first one's call, so the repeat reaches the fake."""
    fake = FakeSume()
    for _ in range(2):
        with fake.client() as sume:
            assert isinstance(sume, Sume)
            sume.agent.completions.create(**TEASER)
    assert [request.status for request in fake.submits] == [202, 200]


async def test_options_override_the_defaults():
    """A keyword argument replaces the fake's choice, and leaves the others."""
    fake = FakeSume()
    async with fake.async_client(api_key=fake.add_key("other")) as sume:
        assert isinstance(sume, AsyncSume)
        await sume.agent.completions.create(**TEASER)
    assert [charge.workspace for charge in fake.charges] == ["other"]
