"""One document with every kind of mistake and oddity that we know of, beside Sume's routes."""

from tests.codegen.documents import (
    BINARY,
    INTEGER,
    STRING,
    array,
    content,
    document,
    enum,
    merge,
    obj,
    operation,
    parameter,
    ref,
)

HOSTILE = (
    '"""\nraise SystemExit("ran")\n"""\\',
    "'''; raise SystemExit('ran') #",
    "{{ 1 / 0 }} {% raw %} {self} %s",
    "```python\nraise SystemExit('ran')\n```\n<script>| # [x](y)",
    "nul \x00, bell \x07, override \u202e, line \u2028, half \ud800, \\N{x} \\u12",
    '# mypy: ignore-errors\n# ruff: noqa\n""""',
    "curly \u2019 " + "long" * 60 + "\\",
)
#: Names that Python, attrs, the stock templates or our own code use.
CLASHING = """class from None self list str dict int bool d cls src_dict field_dict to_dict
from_dict additional_properties model models _models attrs Any Literal Unset timeout take
extra_body business_id l fooBar foo_bar foo-bar 3d $ref __proto__ builtins 名前""".split()  # noqa: SIM905
EVERY_NAME = obj({name: array(STRING) for name in ["", *CLASHING]})
JOB = obj(data=obj(job=obj(id=STRING), status_url=STRING))
PNG = {"type": "string", "contentMediaType": "image/png"}
CAP = {"generation_spend_cap_usd": {"type": "number"}}


def answers(**responses):
    return {"responses": {status.strip("_"): each for status, each in responses.items()}}


def takes(schema, media_type, **more):
    return {**operation(), "requestBody": {**content(schema, media_type), **more}}


SCHEMAS = {
    "Response": obj(d=STRING),
    "response": obj(d=INTEGER),
    "Cat": obj({"kind": STRING, "name": STRING}, "kind"),
    "Dog": obj({"kind": STRING, "name": STRING}, "kind"),
    "Pet": {
        "oneOf": [ref("Cat"), ref("Dog")],
        "discriminator": {"propertyName": "kind", "mapping": {"cat": ref("Cat")["$ref"]}},
    },
    "Node": obj(children=array(ref("Node")), parent={"allOf": [ref("Node")], "nullable": True}),
    "Json": {"anyOf": [STRING, array(ref("Json"))]},
    "Loop": ref("Loop"),
    "Draft": obj(
        {"id": STRING},
        "id",
        title=STRING,
        note={**STRING, "nullable": True},
        anything={},
        metadata={"type": "object"},
        parts=array(ref("Draft")),
        by_name={"additionalProperties": ref("Draft")},
    ),
}

ROUTES = {
    "GET /v1/pets": operation(array(ref("Pet")), operationId="getJob"),
    "GET /v1/pets/{id}": operation(ref("Response"), operationId="get_job"),
    "GET /v1/pets/{name}": operation(ref("response")),
    "DELETE /v1/pets/{id}": answers(_204={}),
    "HEAD /v1/pets/{id}": operation(ref("Pet")),
    "PUT /v1/pets/{id}": answers(_200=content(ref("Cat")), _204={}),
    "POST /v1/nodes": operation(ref("Node"), body=ref("Node")),
    "GET /v1/loose": operation(
        obj(
            fine=obj(n=INTEGER),
            json=ref("Json"),
            loop=ref("Loop"),
            dangling=ref("Missing"),
            odd={"type": "money"},
            never={"allOf": [STRING, INTEGER]},
            no_items={"type": "array"},
            mixed=enum("a", 1, -(10**40), 2.5, True, None, [], {}),
            only_null=enum(None),
            keyed={"additionalProperties": {"additionalProperties": ref("Cat")}},
        )
    ),
    "POST /v1/names": operation(
        EVERY_NAME,
        body=obj(EVERY_NAME["properties"], nested=EVERY_NAME),
        parameters=[parameter("timeout"), parameter("fooBar", "header")],
    ),
    "POST /v1/hostile": operation(
        obj({text: {**enum(*HOSTILE), "description": text} for text in HOSTILE}),
        body=obj(
            choice={**enum(*HOSTILE), "description": "".join(HOSTILE)},
            keys={**obj(dict.fromkeys(HOSTILE, enum(*HOSTILE))), "description": HOSTILE[0]},
        ),
        summary=HOSTILE[3],
        description="\n\n".join(HOSTILE),
    ),
    f"GET /v1/hostile/{HOSTILE[1]}{HOSTILE[0]}": operation(),
    "POST /v1/sizes": operation(
        body=obj(size=enum("4K", "4k", "19.5:9", "auto-", "sume/auto"), png=PNG)
    ),
    "POST /v1/plain": takes({"oneOf": [STRING, INTEGER]}, "application/json"),
    "POST /v1/free": takes({"type": "object"}, "application/json", required=True),
    "POST /v1/either": operation(
        body={"oneOf": [obj({"a": STRING, "b": STRING}, "a", "b"), obj({"a": INTEGER}, "a")]}
    ),
    "POST /v1/forms/multipart": takes(
        obj(file=BINARY, note=STRING, image=PNG, draft=ref("Draft")), "multipart/form-data"
    ),
    "POST /v1/forms/encoded": takes(obj(a=STRING), "application/x-www-form-urlencoded"),
    "PUT /v1/blobs/{id}": takes(BINARY, "image/png"),
    "GET /v1/blobs/{id}": answers(_200=content(BINARY, "video/mp4")),
    "GET /v1/blobs/{id}/caption": answers(_200=content(STRING, "text/plain; charset=utf-8")),
    "GET /v1/search": operation(
        parameters=[
            parameter("many", schema=array(STRING)),
            parameter("joined", schema=array(INTEGER), explode=False),
            parameter("deep", schema=obj(a=STRING), style="deepObject"),
            parameter("spread", schema=obj(b=STRING)),
            {"name": "filter", "in": "query", **content(obj(c=INTEGER))},
            parameter("X-Tags", "header", array(STRING)),
            parameter("Authorization", "header", required=True),
            parameter("theme", "cookie"),
            parameter("unused", "path"),
        ]
    ),
    "GET /v1/search?kind=saved": operation(),
    "GET /v1/formats": operation(
        obj(data=obj(formats=array(obj(id=STRING)), next_cursor=STRING)),
        parameters=[parameter("starting_after")],
    ),
    "POST /v1/music-router/generate": operation(JOB, body=obj({"model": STRING}, "model")),
    "POST /v1/formats/{format}/runs": operation(JOB, body=obj({"take": INTEGER, **CAP})),
    "POST /v1/avatar-1.0/generate": operation(JOB),
    "POST /v1/kling/3.0/motion-control": operation(JOB),
    "POST /v1/speech/speak": operation(obj(url=STRING), body=obj({"text": STRING}, "text")),
    "DELETE /v1/voices/{id}": answers(_200=content(BINARY, "audio/mpeg")),
    "PATCH /v1/drafts": operation(body=ref("Draft")),
    "GET /v1/close": operation(servers=[{"url": "https://elsewhere.test"}]),
    "GET /v1/models": operation(array(obj(id=STRING))),
    "GET /v1/async/jobs/import": operation(),
    "GET /v1/list/list": operation(array(STRING)),
    "GET /v1/twice/{id}/{id}": {},
    "GET /": None,
}

#: The writes that a maintainer has found to be free.
FREE_WRITES = (
    "DELETE /v1/pets/{id}",
    "PUT /v1/pets/{id}",
    "PUT /v1/blobs/{id}",
    "PATCH /v1/drafts",
    *(f"POST /v1/{path}" for path in ("nodes", "names", "hostile", "sizes", "plain", "free")),
    *(f"POST /v1/{path}" for path in ("either", "forms/multipart", "forms/encoded")),
)


def awkward():
    spec = merge(document(ROUTES, **SCHEMAS))
    return {**spec, "info": {"title": HOSTILE[0], "version": HOSTILE[1]}}
