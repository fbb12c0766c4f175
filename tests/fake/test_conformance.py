"""The fake, the snapshot and the recordings were written separately. They must agree."""

import json
import re
from pathlib import Path

import pytest
import yaml
from openapi_schema_validator import OAS30Validator, oas30_format_checker
from pydantic import TypeAdapter

from sume_client.overrides.testing import catalog

CODEGEN = Path(__file__).parents[2] / "codegen"
LITE = "/v1/sume/remix-lite/object-swap/v1.0"
CLIP = {"video_url": "https://example.test/a.mp4", "preset_id": "toy"}


def as_meant(node):
    """Read `nullable` beside `allOf` as "null, or that". Read strictly, 3.0.3 refuses the null."""
    if node.get("nullable") and "allOf" in node:
        null = {"type": "object", "nullable": True, "enum": [None]}
        return {**node, "allOf": [{"anyOf": [null, {"allOf": node["allOf"]}]}]}
    return node


@pytest.fixture(scope="module")
def document():
    document = json.loads((CODEGEN / "snapshot.json").read_bytes(), object_hook=as_meant)
    if len(document["paths"]) > 100:
        pytest.skip("The snapshot is Sume's own now, and the fake has only some of its routes.")
    overlay = yaml.safe_load((CODEGEN / "overlay.yaml").read_text(encoding="utf-8"))
    for route, operation in overlay["additions"].items():
        method, path = route.split()
        document["paths"].setdefault(path, {}).setdefault(method.lower(), operation)
    return document


def resolve(document, node):
    if "$ref" not in node:
        return node
    _, _, section, name = node["$ref"].split("/")
    return document["components"][section][name]


def tour(fake, api):
    """Call every route, on jobs in every state, and meet the errors."""
    for path in ("health", "me", "balance", "open/balance", "open/catalog"):
        api.get(f"/v1/{path}")
    api.post("/v1/open/estimate", {"model": "kling-4", "input": {"duration": 5}})
    api.offer()
    api.post("/v1/image-router/generate", {"model": "gpt-image-2", "prompt": "A cup"})
    for mode in ("motion-transfer", "object-swap", "restyle"):
        api.post(f"/v1/sume/remix/{mode}/v1.0", CLIP)
    api.post(LITE, {"video_url": CLIP["video_url"], "image_urls": ["https://example.test/a.png"]})
    for fake.hit_beside_data in (False, False, True):
        api.run("run")
    for fields in ({}, {}, {"prompt": "Other"}, {"odd": 1}):
        api.video("video", **fields)
    api.video(mode="sync")
    api.video(model="nope")
    api.run(cap=10**9)
    api.using("wrong").video()
    api.using(fake.add_key(dashboard=True)).get("/v1/me")
    for code in ("queue_full", "internal_error", "provider_submission_failed", "overloaded"):
        fake.faults.error(code)
        api.video()

    jobs = [api.buy()]
    fake.fail_next_job()
    jobs.append(api.buy())
    for stage in ("processing", "queued"):
        fake.hold(stage)
        jobs.append(api.buy())
    for job_id in jobs:
        for _ in ("before cancelling", "after"):
            for part in ("", "/status", "/result", "/events"):
                api.get(f"/v1/jobs/{job_id}{part}")
            api.post(f"/v1/jobs/{job_id}/cancel")
    api.get("/v1/jobs")
    api.get("/v1/jobs", limit=1)


def test_replies_fit_the_snapshot(fake, api, document):
    """Every route of the snapshot and overlay is served, with a declared status and schema."""
    replies, served = [], set()
    api.http.event_hooks["response"] = [replies.append]
    tour(fake, api)
    for reply in replies:
        path = re.sub(r"job_[\w-]+", "{id}", reply.url.path)
        operation = document["paths"][path][reply.request.method.lower()]
        declared = resolve(document, operation["responses"][str(reply.status_code)])
        schema = declared["content"]["application/json"]["schema"]
        validator = OAS30Validator(
            schema | {"components": document["components"]}, format_checker=oas30_format_checker
        )
        assert [error.message for error in validator.iter_errors(reply.json())] == [], path
        if reply.is_success:
            served.add(path)
    assert served == set(document["paths"])


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("/v1/agent/completions", catalog.CompletionBody),
        ("/v1/image-router/generate", catalog.ImageBody),
        ("/v1/video-router/generate", catalog.VideoBody),
        ("/v1/sume/remix/restyle/v1.0", catalog.RemixBody),
        (LITE, catalog.RemixLiteBody),
        ("/v1/files/generate-upload-url", catalog.UploadBody),
    ],
)
def test_bodies_fit_the_snapshot(document, path, shape):
    """The fake knows the snapshot's fields, requires the same ones, and takes each enum value."""
    content = document["paths"][path]["post"]["requestBody"]["content"]
    schema = resolve(document, content["application/json"]["schema"])
    ours = TypeAdapter(shape).json_schema()
    assert set(ours["properties"]) == set(schema["properties"])
    assert set(ours["required"]) == set(schema["required"])
    for name, field in schema["properties"].items():
        assert all(map(OAS30Validator(ours["properties"][name]).is_valid, field.get("enum", []))), (
            name
        )


def test_every_field_of_a_paid_body_is_described(document):
    """Tool schemas come from the snapshot, so a chat model needs a description of each field."""
    paid = [item["post"] for item in document["paths"].values() if "post" in item]
    paid = [operation for operation in paid if "402" in operation["responses"]]
    assert len(paid) == 7
    for operation in paid:
        schema = resolve(
            document, operation["requestBody"]["content"]["application/json"]["schema"]
        )
        fields = schema["properties"]
        assert [name for name in fields if not fields[name].get("description")] == []


def field_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in field_paths(item, prefix)}
    if isinstance(value, dict):
        below = (field_paths(item, f"{prefix}.{name}") for name, item in value.items())
        return {prefix}.union(*below)
    return {prefix}


def test_no_field_is_invented(fake, local, shared_data):
    """Where Sume was recorded, each field of the fake's reply is one that Sume sent."""
    receipt = local.post("/v1/sume/remix/restyle/v1.0", CLIP)
    estimate = {"model": "kling-4", "input": {"duration": 5, "resolution": "720p"}}
    replies = {
        "submit_remix_restyle_202": receipt,
        "job_get_completed_200": local.get(f"/v1/jobs/{fake.charges[0].id}"),
        "estimate_kling4_200": local.post("/v1/open/estimate", estimate),
        "open_catalog_subset_200": local.get("/v1/open/catalog"),
        "error_missing_key_401": local.http.get("/v1/jobs"),
    }
    for name, reply in replies.items():
        recorded = json.loads((shared_data / "recorded" / f"{name}.json").read_bytes())
        # Sume sends `routes` on its remix rows, and the recorded subset has none of those rows.
        known = field_paths(recorded) | {".data.models.capabilities.routes"}
        assert field_paths(reply.json()) - known == set(), name
