import json

import pytest

from codegen import layout, words
from codegen.errors import CodegenError
from codegen.names import Lock, name_api
from codegen.pipeline import Tree
from codegen.reader import read_api
from sume_client._sync import SyncClient
from sume_client.overrides.client.aio import AsyncClient
from tests.codegen.corpus import disguise
from tests.codegen.documents import (
    INTEGER,
    STRING,
    document,
    dotted,
    enum,
    named_api,
    obj,
    operation,
    parameter,
    ref,
    sume_routes,
)

THING = obj(id=STRING)


def routes(*names):
    return document({name: operation() for name in names})


def methods(named):
    return {str(route): dotted(route) for route in named.routes}


def models(named):
    """Each published name that is in use, with its model's fields."""
    return {
        name: sorted(model["properties"])
        for first, model in named.models.items()
        for name in (first, *layout.extension(model).get("aliases", ()))
    }


def replies(**schemas):
    return document({f"GET /v1/{name}": operation(schema) for name, schema in schemas.items()})


@pytest.mark.parametrize(
    ("route", "name"),
    [
        ("GET /v1/jobs", "jobs.list"),
        ("POST /v1/agent/completions", "agent.completions.create"),
        ("GET /v1/jobs/{id}", "jobs.get"),
        ("PUT /v1/jobs/{id}", "jobs.replace"),
        ("PATCH /v1/jobs/{id}", "jobs.update"),
        ("DELETE /v1/jobs/{id}", "jobs.delete"),
        ("GET /v1/jobs/{id}/status", "jobs.status"),
        ("POST /v1/jobs/{id}:cancel", "jobs.cancel"),
        ("GET /v1/jobs/{id}/events", "jobs.events.list"),
        ("GET /v1/me", "me.get"),
        ("POST /v1/music-router/generate", "music_router.generate"),
        ("POST /v1/avatar-1.0/generate", "avatar_1_0.generate"),
        ("POST /v1/kling/3.0/motion-control", "kling.v3_0.motion_control"),
        ("GET /v2/teams", "v2.teams.list"),
        ("POST /application.saveBuildType", "application.save_build_type"),
        ("POST /v1/upload", "upload_.create"),
        ("POST /v1/assets/upload", "assets.upload"),
        ("POST /v1/assets/import", "assets.import_"),
    ],
)
def test_a_method_is_named_from_its_route(route, name):
    """The name comes from the HTTP method and the path alone."""
    assert methods(named_api(routes(route))) == {route: name}


def test_a_word_that_groups_routes_is_a_resource():
    """It is a method only if no other route needs it."""
    named = named_api(routes("GET /v1/a/config", "PUT /v1/a/config", "GET /v1/b", "GET /v1/b/{id}"))
    assert sorted(methods(named).values()) == [
        "a.config.get",
        "a.config.replace",
        "b.get",
        "b.list",
    ]


def test_a_new_route_never_renames_an_old_one():
    """New routes that want a published name get a numbered one, whichever sorts first."""
    old = ["GET /v1/a/{x}/{y}", "GET /v1/a/{x}/result", "GET /v1/b/{name}"]
    before = named_api(routes(*old))
    new = ["GET /v1/a/{x}", "GET /v1/a/{x}/result/parts", "GET /v1/b/{id}"]
    after = named_api(routes(*new, *old), before)
    assert methods(before).items() <= methods(after).items()
    assert [methods(after)[each] for each in new] == ["a.get_2", "a.result_2.parts.list", "b.get_2"]


def test_a_removed_route_keeps_its_name():
    """Nothing else takes it, and the route has it again when it returns."""
    first = named_api(routes("GET /v1/a/{x}/{y}"))
    second = named_api(routes("GET /v1/a/{x}"), first)
    third = named_api(routes("GET /v1/a/{x}", "GET /v1/a/{x}/{y}"), second)
    assert methods(third) == {"GET /v1/a/{x}/{y}": "a.get", "GET /v1/a/{x}": "a.get_2"}


def test_arguments_and_fields_keep_their_names():
    """A renamed placeholder, and a new field that wants a published name, change nothing."""
    old = operation(obj(fooBar=STRING), parameters=[parameter("fooBar")])
    before = named_api(document({"POST /v1/a/{id}": old}))
    new = {**old, **operation(obj(foo_bar=STRING, fooBar=STRING), body=obj(foo_bar=STRING))}
    new["parameters"] = old["parameters"]
    after = named_api(document({"POST /v1/a/{thingId}": new}), before)
    arguments = {"path:0": "id", "query:fooBar": "foo_bar", "body:foo_bar": "foo_bar_2"}
    assert {key: each.name for key, each in after.routes[0].arguments.items()} == arguments
    assert after.lock.models["ACreateReply"].fields == {"fooBar": "foo_bar", "foo_bar": "foo_bar_2"}


def test_a_disguise_changes_no_name():
    """With no lock, other schema names, `$ref`s and field orders give the same public names."""
    plain, disguised = named_api(sume_routes()), named_api(disguise(sume_routes()))
    assert list(map(dotted, plain.routes)) == list(map(dotted, disguised.routes))
    assert set(models(plain)) == set(models(disguised))


def test_equal_schemas_share_a_model():
    """Inline or referenced, and however deep their recursion is unrolled."""
    node = obj(next=ref("Node"))
    spec = replies(a=ref("Node"), b=obj(next=obj(next=ref("Node"))), c=obj(next=obj(next=STRING)))
    spec["components"]["schemas"]["Node"] = node
    assert sorted(models(named_api(spec))) == ["AGetReply", "CGetNext", "CGetReply"]


def test_a_shared_model_keeps_its_name_when_a_new_route_sorts_first():
    """Without the lock it would be named after the new route."""
    before = named_api(replies(m=THING))
    assert list(models(named_api(replies(a=THING, m=THING)))) == ["AGetReply"]
    assert list(models(named_api(replies(a=THING, m=THING), before))) == ["MGetReply"]


def test_a_shared_model_outlives_the_route_that_named_it():
    """The name moves to its next use."""
    before = named_api(replies(a=obj(x=THING), b=obj(x=THING)))
    after = named_api(replies(b=obj(x=THING)), before)
    assert models(after) == {"AGetReply": ["x"], "AGetX": ["id"]}


def test_models_that_merge_and_split_again_keep_their_names():
    """Both names work while they are one model, and each then goes back to its own route."""
    apart = named_api(replies(a=THING, b=obj(n=INTEGER)))
    together = named_api(replies(a=THING, b=THING), apart)
    aliases = {name: model["x-sume"]["aliases"] for name, model in together.models.items()}
    assert aliases == {"AGetReply": ["BGetReply"]}
    again = named_api(replies(a=obj(p=STRING), b=obj(q=STRING)), together)
    assert models(again) == {"AGetReply": ["p"], "BGetReply": ["q"]}


def test_variants_keep_their_names_when_reordered():
    """They are recognised by their tags, else by their fields."""
    cat, dog = obj(kind=enum("cat")), obj(kind=enum("dog"), bark=STRING)
    left, right = obj(a=STRING, b=STRING), obj(y=STRING, z=STRING)
    before = named_api(replies(pet={"oneOf": [cat, dog]}, side={"oneOf": [left, right]}))
    grown = obj(right["properties"], new=STRING)
    after = named_api(replies(pet={"oneOf": [dog, cat]}, side={"oneOf": [grown, left]}), before)
    assert models(after) == {**models(before), "SideGetReplyVariant2": ["new", "y", "z"]}


@pytest.mark.parametrize("others", [["dog"], ["dog", "newt"]])
def test_a_removed_variant_does_not_pass_its_name_on(others):
    """`Cat` must not come to mean a dog."""

    def pets(*kinds):
        return replies(pet={"oneOf": [obj(kind=enum(kind)) for kind in kinds]})

    after = named_api(pets(*others), named_api(pets("cat", "dog")))
    assert "PetGetReplyDog" in models(after) and "PetGetReplyCat" not in models(after)


def test_hand_written_members_are_reserved():
    """No resource can take the name of one."""
    members = {name for cls in (SyncClient, AsyncClient) for name in dir(cls) if name[0] != "_"}
    assert members <= words.CLIENT_MEMBERS


@pytest.mark.parametrize(
    ("lock", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"format": 1, "models": {"a b": {"at": []}}}, "cannot be a public name"),
        ({"format": 1, "methods": {"GET /": {"name": "get", "path": "/"}}}, "a resource and a"),
    ],
)
def test_a_lock_that_cannot_be_trusted_is_refused(lock, message):
    """Its names go into source code, and a later format may mean something else."""
    with pytest.raises(CodegenError, match=message):
        Lock.load(json.dumps(lock).encode())


def test_a_lock_that_gives_one_name_twice_is_refused():
    """A bad merge must not let one method overwrite another."""
    before = named_api(routes("GET /v1/a", "GET /v1/b"))
    before.lock.methods["GET /v1/b"] = before.lock.methods["GET /v1/a"]
    with pytest.raises(CodegenError, match=r"a\.get two meanings"):
        named_api(routes("GET /v1/a"), before)


def as_published(spec):
    api = read_api(spec, Tree().overlay())
    name_api(api, Tree().lock())
    return {dotted(route): route for route in api.routes}


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_a_version_in_the_servers_url_changes_no_route(prefix):
    """It counts once, whether or not the paths repeat it."""
    spec = sume_routes()
    spec["servers"] = [{"url": "https://sume.test/v1/"}]
    spec["paths"] = {
        prefix + path.removeprefix("/v1"): each for path, each in spec["paths"].items()
    }
    routes, expected = as_published(spec), as_published(sume_routes())
    assert list(routes) == list(expected)
    assert list(map(str, routes.values())) == list(map(str, expected.values()))


def test_a_closing_slash_changes_no_name_and_no_key():
    """Some routers document `/v1/jobs` as `/v1/jobs/`."""
    spec = sume_routes()
    spec["paths"] = {f"{path}/": each for path, each in spec["paths"].items()}
    routes = as_published(spec)
    assert list(routes) == list(as_published(sume_routes()))
    assert routes["agent.completions.create"].path == "/v1/agent/completions"


def test_a_deprecated_alias_does_not_take_the_name():
    """Of two new routes that want one name, the current one gets it."""
    routes = {"GET /v1/lip-sync": operation(deprecated=True), "GET /v1/lip_sync": operation()}
    named = {each.path: dotted(each) for each in named_api(document(routes)).routes}
    assert named == {"/v1/lip_sync": "lip_sync.get", "/v1/lip-sync": "lip_sync.get_2"}


def test_a_route_with_and_without_a_closing_slash_is_two_methods():
    """The published one keeps its name, whichever of them it is."""
    both = named_api(routes("GET /v1/a", "GET /v1/a/"), after=named_api(routes("GET /v1/a/")))
    assert {dotted(each): each.path for each in both.routes} == {
        "a.get": "/v1/a/",
        "a.get_2": "/v1/a",
    }


def test_a_new_route_never_takes_a_published_shortcut():
    """`sume.remix` keeps meaning `sume.sume.remix`, unless `/v1/remix` had the name first."""
    nested, top = "POST /v1/sume/remix/restyle", "POST /v1/remix/restyle"
    both = routes(nested, top)
    assert methods(named_api(both, named_api(routes(nested))))[top] == "remix_2.restyle"
    assert methods(named_api(both, named_api(routes(top))))[top] == "remix.restyle"
