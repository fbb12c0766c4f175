import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen import drift
from codegen.api.shapes import ANY, describe, fields_of, variants
from codegen.emit import package
from codegen.errors import Refusal
from codegen.spec.document import operations
from codegen.tree import Tree
from tests.codegen.awkward import CLASHING, HOSTILE
from tests.codegen.documents import (
    INTEGER,
    STRING,
    array,
    catalogue,
    document,
    enum,
    obj,
    operation,
    ref,
)


def read(schema, **schemas):
    """Return a schema's shape in a request and in a reply, and the notes about it."""
    holder = obj(x=schema)
    api = catalogue(document({"PUT /a": operation(holder, body=holder)}, **schemas)).api
    (route,) = api.routes
    return route.arguments[0].shape, fields_of(route.reply.shape)["x"].shape, api.notes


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
    request, reply, notes = read(schema, Text=STRING)
    assert (describe(request), describe(reply), notes) == ("null or string", "null or string", [])


def test_all_of_is_flattened():
    """Fields and `required` add up, and a repeated field is narrowed."""
    base = obj({"id": STRING, "size": {"type": "number"}}, "id")
    shape, _, _ = read({"allOf": [ref("Base"), obj({"size": INTEGER}, "size")]}, Base=base)
    fields = {name: (describe(f.shape), f.required) for name, f in shape.fields.items()}
    assert fields == {"id": ("string", True), "size": ("integer", True)}


def test_fields_beside_a_union_belong_to_every_variant():
    """This holds when the variants also inherit from the union's own schema."""
    base = {**obj(id=STRING), "oneOf": [ref("A"), obj(b=STRING)]}
    shape, _, _ = read(ref("Base"), Base=base, A={"allOf": [ref("Base"), obj(a=STRING)]})
    assert [sorted(each.fields) for each in variants(shape)] == [["a", "id"], ["b", "id"]]


def test_a_union_that_only_constrains_is_one_object():
    """`anyOf: [{required: [a]}, {required: [b]}]` makes no variants."""
    schema = {**obj(a=STRING, b=STRING), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    shape, _, _ = read(schema)
    assert [each.required for each in shape.fields.values()] == [False, False]


def test_enums_are_open_where_they_drift():
    """A reply's are open, but for tags. A request's are closed, but for `model`."""
    request, reply, _ = read(obj(model=enum("a", "b"), size=enum("s", "l"), kind=enum("cat")))
    closed, opened = "string enum", "string or string enum"
    assert [describe(each.shape) for each in request.fields.values()] == [opened, closed, closed]
    assert [describe(each.shape) for each in reply.fields.values()] == [opened, opened, closed]


def test_read_only_and_write_only_fields_go_one_way():
    """A request is not asked for what only a reply has."""
    schema = obj(id={**STRING, "readOnly": True}, secret={**STRING, "writeOnly": True})
    request, reply, _ = read(schema)
    assert (list(request.fields), list(reply.fields)) == (["secret"], ["id"])


def test_a_long_chain_of_references_is_typed_to_its_end():
    """It is not nesting that the limits are about, and it exhausts no stack."""
    chain = {f"S{n}": obj(next=ref(f"S{n + 1}")) for n in range(1500)}
    named = catalogue(document({"GET /a": operation(ref("S0"))}, **chain, S1500=STRING))
    assert (len(named.models), named.api.notes) == (1500, [])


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
    """It is cut short and reported, instead of filling the memory."""
    request, _, notes = read(ref("S0"), **schemas)
    assert request == ANY
    assert "too many variants" in notes[-1].reason


TEXT = st.sampled_from([*CLASHING, *HOSTILE, "", "a", "data", "type", "next_cursor"])
TYPES = st.sampled_from(["string", "integer", "number", "boolean", "array", "object", "null", "?"])
JUNK = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.just([]) | st.just({})
REFS = st.sampled_from(["A", "B", "A/properties/a", "Missing"]).map(lambda name: ref(name)["$ref"])


def some(**keys):
    """A dict of a few of these keys, where any value may be junk instead."""
    entries = [st.tuples(st.just(key), value | JUNK) for key, value in keys.items()]
    return st.lists(st.one_of(entries), max_size=5).map(dict)


SCHEMAS = st.recursive(
    st.fixed_dictionaries({"type": TYPES}) | st.fixed_dictionaries({"$ref": REFS}),
    lambda inner: some(
        type=TYPES | st.lists(TYPES | JUNK, max_size=3),
        properties=st.dictionaries(TEXT, inner, max_size=4),
        required=st.lists(TEXT | JUNK, max_size=3),
        enum=st.lists(JUNK, max_size=4),
        discriminator=some(propertyName=TEXT, mapping=st.dictionaries(TEXT, REFS | JUNK)),
        format=st.just("binary"),
        **dict.fromkeys(["const", "nullable", "description", "minimum", "default"], JUNK),
        **dict.fromkeys(["items", "additionalProperties", "not"], inner),
        **dict.fromkeys(["allOf", "oneOf", "anyOf", "prefixItems"], st.lists(inner, max_size=3)),
    ),
    max_leaves=12,
)
MEDIA = st.sampled_from(["application/json", "multipart/form-data", "text/plain", "*/*", "a/b", ""])
CONTENT = st.dictionaries(MEDIA, st.fixed_dictionaries({"schema": SCHEMAS}) | JUNK, max_size=2)
PLACES = st.sampled_from(["query", "header", "path", "cookie", "body"])
PARAMETERS = st.fixed_dictionaries(
    {"name": TEXT, "in": PLACES},
    optional={"schema": SCHEMAS, "content": CONTENT, "style": JUNK, "explode": JUNK},
)
CARRIER = st.fixed_dictionaries({"content": CONTENT}, optional={"required": JUNK}) | JUNK
STATUSES = st.sampled_from(["200", "202", "2XX", "204", "402", "default", "x-a"])
OPERATIONS = JUNK | st.fixed_dictionaries(
    {"responses": st.dictionaries(STATUSES, CARRIER, max_size=3)},
    optional={"parameters": st.lists(PARAMETERS | JUNK, max_size=3), "requestBody": CARRIER},
)
PATHS = st.lists(TEXT | TEXT.map("{{{}}}".format), max_size=3).map(lambda p: "/" + "/".join(p))
ROUTES = st.builds("{} {}".format, st.sampled_from(["GET", "POST", "PUT"]), PATHS)
DOCUMENTS = st.builds(
    document, st.dictionaries(ROUTES, OPERATIONS, min_size=1, max_size=4), A=SCHEMAS, B=SCHEMAS
)


@settings(max_examples=60)
@given(DOCUMENTS, DOCUMENTS)
def test_any_document_gives_a_method_for_each_operation(old, new):
    """However wrong it is, the output compiles, the report is written and the lock holds."""
    before = catalogue(old)
    named = catalogue(new, before)
    assert len({each.dotted for each in named.methods}) == len(list(operations(new)))
    assert catalogue(new, named).lock.dump() == named.lock.dump()
    drift.report(before, named).encode()
    for name, text in package.render(named, package.Inputs("1", Tree().exports(), "")).items():
        if name.endswith(".py"):
            compile(text.encode(), name, "exec")


def test_a_path_that_leads_nowhere_is_refused():
    """Its operations cannot be known, and none may be lost in silence."""
    with pytest.raises(Refusal, match="'/a' is a \\$ref that leads nowhere"):
        catalogue({"openapi": "3.1.0", "paths": {"/a": {"$ref": "#/components/pathItems/A"}}})
