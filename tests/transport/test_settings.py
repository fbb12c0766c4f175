"""A setting that cannot be used gets an `InputError`, however odd its value is."""

import functools

import pytest

from sume_client import InputError
from tests.support.orders import teaser

ODD = {
    "deep": functools.reduce(lambda inner, _: [inner], range(10_000), []),
    "huge": 10**5000,
    "huge inside": {"a": [-(10**5000)]},
    "long": "a" * 10**6,
}


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("name", ["take", "business_id", "timeout"])
def test_an_odd_argument_gets_a_short_refusal(fake, name, odd):
    with pytest.raises(InputError, match=name) as caught:
        teaser(fake.client(), **{name: ODD[odd]})
    assert len(str(caught.value)) < 300 and not fake.requests


@pytest.mark.parametrize("odd", ["deep", "huge inside", "long"])
def test_an_odd_number_of_retries_gets_a_short_refusal(fake, odd):
    with pytest.raises(InputError, match="max_retries") as caught:
        fake.client(max_retries=ODD[odd])
    assert len(str(caught.value)) < 300
