import pytest

from tests.parking.studio import SHAPES, Studio


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture
def make_studio(fake):
    """Makes studios, and fails the test if a resumer reported an error that it did not look at."""
    studios = []

    def make(shape="agent", flavour="sync", ledger="memory://", **options):
        studios.append(Studio(fake, fake.client(ledger=ledger), shape, flavour, **options))
        return studios[-1]

    yield make
    for studio in studios:
        studio.sume.close()
        assert studio.errors == []


@pytest.fixture
def studio(make_studio, shape, flavour):
    return make_studio(shape, flavour)
