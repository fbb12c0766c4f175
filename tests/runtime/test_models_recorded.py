"""Replies recorded from Sume, read by the generated models."""

import json

import pytest

from sume_client import _snapshot, models
from sume_client.overrides.runtime.models import Model

MODELS = {
    "error": "ErrorReply",
    "estimate": "OpenEstimateReply",
    "fragment": "ErrorReply",
    "job_get": "JobsGetReply",
    "open_catalog": "OpenCatalogReply",
    "submit": "SubmitReply",
}


@pytest.fixture(scope="module")
def recordings(shared_data):
    found = {}
    for path in sorted((shared_data / "recorded").glob("*.json")):
        data = json.loads(path.read_bytes())
        if path.name.startswith("fragment"):
            data = {"error": {"details": data}}
        (name,) = [name for prefix, name in MODELS.items() if path.name.startswith(prefix)]
        found[path.stem] = data, getattr(models, name).from_dict(data)
    assert len(found) >= len(MODELS)
    return found


def undeclared(value):
    if isinstance(value, list):
        return [name for item in value for name in undeclared(item)]
    if not isinstance(value, Model):
        return []
    return [*value.additional_properties, *undeclared(list(vars(value).values()))]


def test_no_recording_loses_a_field(recordings):
    """Each comes back from its model as it went in."""
    for data, reply in recordings.values():
        assert reply.to_dict() == data


def test_the_reconstruction_declares_what_was_recorded(recordings):
    """Only the remix receipt's two extras, which the evidence does not describe, are untyped."""
    if not _snapshot.RECONSTRUCTION:
        pytest.skip("The snapshot is Sume's own, which need not declare all that Sume sends.")
    found = {name: undeclared(reply) for name, (_, reply) in recordings.items()}
    extras = {name: fields for name, fields in found.items() if fields}
    assert extras == {"submit_remix_restyle_202": ["remix", "sync"]}


def test_recordings_are_typed_all_the_way_down(recordings):
    """Nested objects are models, with nulls and fractions as they were sent."""
    job = recordings["job_get_completed_200"][1].data.job
    assert isinstance(job, models.Job)
    assert (job.status, job.error, job.usage_summary.captured_usd_cents) == ("completed", None, 99)
    assert job.result.artifacts[1].stage == "poster"
    estimate = recordings["estimate_seedance_fractional_quantity_200"][1]
    assert estimate.data.billing.quantity == 194.4
    assert recordings["open_catalog_subset_200"][1].data.models[0].pricing.options[1].audio is True
    assert recordings["error_missing_key_401"][1].error.code == "unauthorized"
