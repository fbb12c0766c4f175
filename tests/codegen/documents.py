"""Short ways to write OpenAPI, and to see what the pipeline makes of it."""

import copy
from functools import cache

from codegen.document import operations, route_key
from codegen.names import Lock, name_api
from codegen.normalized import export
from codegen.overlay import Overlay, key_of
from codegen.pipeline import Tree
from codegen.reader import read_api

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
BINARY = {"type": "string", "format": "binary"}


def obj(properties=None, /, *required, **more):
    schema = {"type": "object", "properties": {**(properties or {}), **more}}
    return {**schema, "required": list(required)} if required else schema


def array(items):
    return {"type": "array", "items": items}


def enum(*values):
    return {"enum": list(values)}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def parameter(name, place="query", schema=STRING, **more):
    return {"name": name, "in": place, "schema": schema, **more}


def content(schema, media_type="application/json"):
    return {"content": {media_type: {"schema": schema}}}


def operation(reply=None, *, body=None, parameters=(), **more):
    found = {"parameters": list(parameters), "responses": {"200": content(reply) if reply else {}}}
    if body is not None:
        found["requestBody"] = {"required": True, **content(body)}
    return {**found, **more}


def document(routes, **schemas):
    """Build one from `{"GET /v1/a": operation(...)}`."""
    paths = {}
    for route, each in routes.items():
        method, path = route.split(" ", 1)
        paths.setdefault(path, {})[method.lower()] = each
    info = {"title": "Test", "version": "1"}
    return {"openapi": "3.0.3", "info": info, "paths": paths, "components": {"schemas": schemas}}


def named_api(spec, after=None, overlay=None):
    """Name a document, with the lock that the API `after` left, read back from its text."""
    api = read_api(spec, overlay or Overlay())
    api.lock = name_api(api, Lock.load(after.lock.dump().encode()) if after else Lock())
    return api


def exported(api):
    return export(api, source="", snapshot_sha256="")


def normalized(spec):
    return exported(named_api(spec))


def dotted(route):
    return route.operation["operationId"]


def sume_routes():
    """The snapshot, cut down to the routes that we know, so that it stays small when it is real."""
    return copy.deepcopy(_sume_routes())


@cache
def _sume_routes():
    snapshot, overlay = Tree().snapshot(), Tree().overlay()
    others = ["GET /v1/me", "GET /v1/balance", "GET /v1/health", "GET /v1/jobs/{}/events"]
    known = {key_of(route) for route in (*overlay.rules, *overlay.needs, *others)}
    paths = {path for method, path, _ in operations(snapshot) if route_key(method, path) in known}
    return {**snapshot, "paths": {p: item for p, item in snapshot["paths"].items() if p in paths}}


def merge(base, sume=None):
    """Add Sume's routes to a document, which then has all that the hand-written code needs."""
    sume = sume or sume_routes()
    components = {section: dict(each) for section, each in base.get("components", {}).items()}
    for section, entries in sume["components"].items():
        components.setdefault(section, {}).update(entries)
    return {**base, "paths": {**base["paths"], **sume["paths"]}, "components": components}
