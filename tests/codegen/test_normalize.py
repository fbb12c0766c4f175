import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from codegen import drift
from codegen.document import dump, operations
from codegen.drift import describe
from codegen.emit.generator import Generator
from codegen.errors import CodegenError
from codegen.normalized import keep_published
from codegen.overlay import Overlay
from codegen.shapes import ANY, variants
from tests.codegen.awkward import CAP, CLASHING, HOSTILE
from tests.codegen.documents import (
    INTEGER,
    STRING,
    array,
    document,
    dotted,
    enum,
    exported,
    named_api,
    obj,
    operation,
    parameter,
    ref,
)


def read(schema, **schemas):
    """Return a schema's shape in a request and in a reply, and the API that has its models."""
    holder = obj(x=schema)
    api = named_api(document({"PUT /a": operation(holder, body=holder)}, **schemas))
    slots = api.routes[0].slots
    return slots["body:x"].schema, api.models.at(slots["reply"].schema, "x"), api


def fields(schema, **schemas):
    """Return an object's fields in a request and in a reply."""
    request, reply, api = read(schema, **schemas)
    return api.models.fields(request), api.models.fields(reply)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "nullable": True},
        {"type": ["string", "null"]},
        {"anyOf": [STRING, {"type": "null"}]},
        {"oneOf": [STRING, {"nullable": True}]},
        {"oneOf": [STRING, {"enum": [None], "nullable": True}]},
        {"allOf": [ref("Text")], "nullable": True},
        {"allOf": [ref("Text"), {"nullable": True}]},
        {**ref("Text"), "nullable": True},
        {"anyOf": [{"anyOf": [{"not": {}}, STRING]}, {"type": "null"}]},
    ],
)
def test_there_is_one_form_of_nullable(schema):
    """Every dialect's way of saying it gives the same shape."""
    request, reply, api = read(schema, Text=STRING)
    assert (describe(request), describe(reply)) == ("null or string", "null or string")
    assert api.notes == []


def test_all_of_is_flattened():
    """Fields and `required` add up, and a repeated field is narrowed."""
    base = obj({"id": STRING, "size": {"type": "number"}}, "id")
    request, _ = fields({"allOf": [ref("Base"), obj({"size": INTEGER}, "size")]}, Base=base)
    found = {name: (describe(each.schema), each.required) for name, each in request.items()}
    assert found == {"id": ("string", True), "size": ("integer", True)}


def test_fields_beside_a_union_belong_to_every_variant():
    """This holds when the variants also inherit from the union's own schema."""
    base = {**obj(id=STRING), "oneOf": [ref("A"), obj(b=STRING)]}
    shape, _, api = read(ref("Base"), Base=base, A={"allOf": [ref("Base"), obj(a=STRING)]})
    assert [sorted(api.models.fields(each)) for each in variants(shape)] == [
        ["a", "id"],
        ["b", "id"],
    ]


def test_a_union_that_only_constrains_is_one_object():
    """`anyOf: [{required: [a]}, {required: [b]}]` makes no variants."""
    schema = {**obj(a=STRING, b=STRING), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    shape, _, api = read(schema)
    assert variants(shape) == [shape]
    assert [each.required for each in api.models.fields(shape).values()] == [False, False]


def test_enums_are_open_where_upstream_adds_values():
    """A reply's enums are open, except tags. A request's are closed, except `model`."""
    request, reply = fields(obj(model=enum("a", "b"), size=enum("s", "l"), kind=enum("cat")))
    closed, opened = "string enum", "string or string enum"
    assert [describe(each.schema) for each in request.values()] == [opened, closed, closed]
    assert [describe(each.schema) for each in reply.values()] == [opened, opened, closed]


def test_read_only_and_write_only_fields_go_one_way():
    """A request is not asked for what only a reply has."""
    schema = obj(id={**STRING, "readOnly": True}, secret={**STRING, "writeOnly": True})
    request, reply = fields(schema)
    assert (list(request), list(reply)) == (["secret"], ["id"])


def test_a_field_with_a_default_can_be_left_out():
    """Even if the document lists it as required. A reply still always has it."""
    request, reply = fields(obj({"mode": {**STRING, "default": "async"}}, "mode"))
    assert (request["mode"].required, reply["mode"].required) == (False, True)


def test_a_long_chain_of_references_is_typed_to_its_end():
    """The nesting limit does not apply to it, and it does not overflow the stack."""
    chain = {f"S{n}": obj(next=ref(f"S{n + 1}")) for n in range(1500)}
    named = named_api(document({"GET /a": operation(ref("S0"))}, **chain, S1500=STRING))
    assert (len(named.models), named.notes) == (1500, [])


@pytest.mark.parametrize(
    "schemas",
    [
        {"S0": {"allOf": [{"oneOf": [obj({f"{n}{v}": STRING}) for v in "ab"]} for n in range(20)]}},
        {"S0": {"oneOf": [obj({f"f{n}": STRING}) for n in range(400)]}},
        {
            f"S{n}": {
                "anyOf": [array(ref(f"S{n + 1}")), {"additionalProperties": ref(f"S{n + 1}")}]
            }
            | {"oneOf": [{"type": "array"}, {"type": "object"}, array(INTEGER), array(STRING)]}
            for n in range(40)
        },
    ],
    ids=["a product of unions", "a wide union", "a doubling chain"],
)
def test_a_schema_that_multiplies_becomes_plain_json(schemas):
    """In a reply it is cut short and reported, instead of filling the memory."""
    _, reply, api = read(ref("S0"), **schemas)
    assert reply == ANY
    assert "too many variants" in api.notes[-1].reason


TEXT = st.sampled_from([*CLASHING, *HOSTILE, "", "a", "data", "type", "next_cursor"])
TYPES = st.sampled_from(["string", "integer", "number", "boolean", "array", "object", "null", "?"])
JUNK = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.just([]) | st.just({})
REFS = st.sampled_from(["A", "B", "A/properties/a", "Missing"]).map(lambda name: ref(name)["$ref"])


def mostly(strategy):
    """Junk one time in eight: often enough to be tested, and the document stays mostly valid."""
    return st.integers(0, 7).flatmap(lambda roll: JUNK if roll == 7 else strategy)


def some(always, **maybe):
    optional = {key: mostly(value) for key, value in maybe.items()}
    return st.fixed_dictionaries(always, optional=optional)


def schemas(inner):
    members = st.lists(inner, min_size=1, max_size=3)
    fields = st.dictionaries(TEXT, mostly(inner), min_size=1, max_size=4)
    tagging = some({"propertyName": TEXT}, mapping=st.dictionaries(TEXT, REFS, max_size=2))
    return st.one_of(
        some({"properties": fields}, required=st.lists(TEXT), description=TEXT, nullable=JUNK),
        some({"properties": fields}, additionalProperties=inner, allOf=members, oneOf=members),
        some({"oneOf": members}, discriminator=tagging, type=TYPES),
        some({}, items=inner, prefixItems=members, additionalProperties=inner),
        some({}, allOf=members, anyOf=members),
    )


LEAVES = st.one_of(
    some({"type": TYPES | st.lists(TYPES | JUNK)}, format=st.just("binary"), minimum=JUNK),
    some({"enum": st.lists(JUNK, max_size=4)}, const=JUNK, type=TYPES),
    some({"$ref": REFS}, nullable=JUNK),
)
SCHEMAS = schemas(st.recursive(LEAVES, schemas, max_leaves=3)) | LEAVES
MEDIA = st.just("application/json") | st.sampled_from(
    ["multipart/form-data", "text/csv", "*/*", ""]
)
CONTENT = st.dictionaries(MEDIA, mostly(some({"schema": SCHEMAS})), min_size=1, max_size=2)
PLACES = st.sampled_from(["query", "header", "path", "cookie", "body"])
PARAMETERS = some({"name": TEXT, "in": PLACES, "schema": LEAVES}, style=JUNK, explode=JUNK)
CARRIER = mostly(some({"content": mostly(CONTENT)}, required=JUNK))
STATUSES = st.sampled_from(["200", "202", "2XX", "204", "402", "default", "x-a"])
OPERATIONS = mostly(
    some(
        {"responses": st.dictionaries(STATUSES, CARRIER, min_size=1, max_size=2)},
        parameters=st.lists(mostly(PARAMETERS), max_size=3),
        requestBody=CARRIER,
    )
)
PATHS = st.lists(TEXT | TEXT.map("{{{}}}".format), max_size=3).map(lambda p: "/" + "/".join(p))
ROUTES = st.builds("{} {}".format, st.sampled_from(["GET", "POST", "PUT"]), PATHS)
DOCUMENTS = st.builds(
    document, st.dictionaries(ROUTES, OPERATIONS, min_size=1, max_size=2), A=SCHEMAS, B=SCHEMAS
)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(DOCUMENTS, DOCUMENTS)
def test_any_document_gives_a_method_for_each_operation(old, new):
    """However wrong it is, the output compiles, the report is written and a rerun is equal."""
    # The new document has the old one's routes too, and gives their `$ref`s other meanings.
    new = {**new, "paths": old["paths"] | new["paths"]}
    before = named_api(old)
    named = named_api(new, before)
    assert len(set(map(dotted, named.routes))) == len(list(operations(new)))
    assert named_api(new, named).lock.dump() == named.lock.dump()
    drift.report(before, named).encode()
    first, second = exported(named), exported(named_api(new, named))
    keep_published(first, exported(before), Overlay(), remove=())
    keep_published(second, json.loads(dump(first)), Overlay(), remove=())
    assert dump(second) == dump(first)
    assert_compiles(first)


def assert_compiles(normalized):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "normalized.json")).write_text(dump(normalized))
        Generator(source, Path(folder)).write_package()
        for path in Path(folder).rglob("*.py"):
            compile(path.read_bytes(), path.name, "exec")


def test_a_long_chain_of_models_is_generated():
    """The library copies the models of each reply, which must not exhaust the stack."""
    chain = {f"S{n}": obj(next=ref(f"S{n + 1}")) for n in range(250)}
    # Routes that reach the end of the chain first make the library read it backwards.
    routes = {f"GET /a/r{249 - n:03}": operation(ref(f"S{n}")) for n in range(250)}
    assert_compiles(exported(named_api(document(routes, **chain, S250=STRING))))


def test_a_path_whose_target_is_missing_is_refused():
    """Its operations cannot be known, and none may be lost without notice."""
    with pytest.raises(CodegenError, match="'/a' is a \\$ref whose target is missing"):
        named_api({"openapi": "3.1.0", "paths": {"/a": {"$ref": "#/components/pathItems/A"}}})


def route_of(spec, **schemas):
    (route,) = named_api(document({"POST /a": spec}, **schemas)).routes
    return route


@pytest.mark.parametrize(
    "rules",
    [
        {"allOf": [{"anyOf": [{"required": ["a"]}, obj({f"k{n}": INTEGER})]} for n in range(40)]},
        {"oneOf": [obj({f"k{n}": INTEGER}) for n in range(400)]},
    ],
    ids=["multiplied", "listed"],
)
def test_a_body_with_too_many_variants_keeps_its_fields(rules):
    """It is read as one object, so its cap is still sent."""
    body = {**obj({"model": STRING, "again": ref("Body"), **CAP}, "model"), **rules}
    route = route_of(operation(body=ref("Body")), Body=body)
    arguments = {a.name: (describe(a.schema), a.required) for a in route.arguments.values()}
    assert (arguments["model"], arguments["k7"]) == (("string", True), ("integer", False))
    assert route.metadata["cap_in_body"]


def test_a_field_that_one_variant_forbids_keeps_its_type():
    """`not: {}` is how OpenAPI 3.0 says that a model has no such field."""
    body = {"oneOf": [obj(seed=INTEGER), obj(seed={"not": {}}, prompt=STRING)]}
    assert describe(route_of(operation(body=body)).arguments["body:seed"].schema) == "integer"


def test_the_limits_of_variants_widen():
    """A tool must not hold one model's request to another model's limits."""

    def variant(**limits):
        number = {**INTEGER, **limits}
        return obj(seconds=number, cuts=array(number), scenes={"additionalProperties": number})

    body = {"oneOf": [variant(minimum=4, maximum=8), variant(maximum=15)]}
    seconds, cuts, scenes = route_of(operation(body=body)).arguments.values()
    assert seconds.schema == cuts.schema["items"] == {**INTEGER, "maximum": 15}
    assert scenes.schema["additionalProperties"] == seconds.schema


def test_a_parameter_with_a_default_can_be_left_out():
    """Tools that mark such a field as required do the same to a query."""
    limit = parameter("limit", schema={**INTEGER, "default": 20}, required=True)
    assert not route_of(operation(parameters=[limit])).arguments["query:limit"].required


def test_a_credential_whose_scheme_is_a_reference_is_no_argument():
    spec = document({"GET /a": operation(parameters=[parameter("X-Token", "header")])})
    spec["x-token"] = {"type": "apiKey", "in": "header", "name": "X-Token"}
    spec["components"]["securitySchemes"] = {"token": {"$ref": "#/x-token"}}
    assert named_api(spec).routes[0].arguments == {}
