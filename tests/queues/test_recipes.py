"""What the manual's recipes record, with their code taken from the page."""

import logging
import re
from contextlib import suppress

import pytest

from sume_client import BudgetExceededError, JobFailedError, SpendCapError
from tests.support.environments import ROOT
from tests.support.orders import teaser, video

PAGE = (ROOT / "docs" / "task-queues.md").read_text(encoding="utf-8")


@pytest.fixture
def recipe(fake):
    """Runs the example that defines a function, and gives its client."""

    def run(function):
        examples = re.findall(r"(?ms)^```python\n(.*?)^```$", PAGE)
        (example,) = [each for each in examples if f"def {function}(" in each]
        names = {"Sume": fake.client, "Event": object}
        exec(example, names)
        return names["sume"]

    return run


def test_the_metrics_count_each_event_and_add_up_what_was_charged(fake, recipe, monkeypatch):
    sdk = pytest.importorskip("opentelemetry.sdk.metrics")
    reader = pytest.importorskip("opentelemetry.sdk.metrics.export").InMemoryMetricReader()
    provider = sdk.MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr("opentelemetry.metrics.get_meter", provider.get_meter)

    with recipe("measure") as sume:
        fake.bill_next_job("0.75")
        for _ in range(3):
            video(sume).wait()
        fake.fail_next_job()
        with pytest.raises(JobFailedError):
            video(sume, prompt="A mug").wait()
        with pytest.raises(SpendCapError):
            video(sume, model="veo-3.1")
        teaser(sume).wait()

    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    recorded = {
        (metric.name, point.attributes["model"], point.attributes.get("type")): point.value
        for metric in scope.metrics
        for point in metric.data.data_points
    }
    assert recorded == {
        ("sume.events", "kling-4", "bought"): 2,
        ("sume.events", "kling-4", "repeated"): 2,
        ("sume.events", "kling-4", "settled"): 2,
        ("sume.events", "veo-3.1", "refused"): 1,
        ("sume.events", "none", "bought"): 1,
        ("sume.events", "none", "settled"): 1,
        ("sume.cost", "kling-4", None): 0.75,
        ("sume.cost", "none", None): 2,
    }


def test_the_warning_starts_at_exactly_80_percent_and_only_for_purchases(recipe, caplog):
    """The budget pays for five videos. The order itself has no limit."""
    caplog.set_level(logging.WARNING)
    warned = []
    with recipe("warn") as sume:
        for take in 1, 2, 3, 4, 4, 5, 6:
            caplog.clear()
            with suppress(BudgetExceededError):
                video(sume, business_id="order-1", take=take).wait()
            warned.append(caplog.messages)
    at_80, at_100 = ([f"videos has used {percent}% of its budget"] for percent in (80, 100))
    assert warned == [[], [], [], at_80, [], at_100, []]
