"""
Writes `openapi.normalized.json`: the whole published API, and the generator's only input.

Sume's document is known to leave out live routes. The committed normalized document says what is
published, and whatever the new one lacks is copied from it. Only `--remove` deletes anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from fnmatch import fnmatchcase

from codegen import layout
from codegen.document import PLACEHOLDER, Json, bare_path
from codegen.errors import CodegenError
from codegen.layout import DROPPED_NOTE, Value, content_of, extension, models_in
from codegen.overlay import Overlay
from codegen.routes import Api, Note, Route, apply_rule
from codegen.shapes import kind, renamed, variants


def export(api: Api, source: str, snapshot_sha256: str) -> Json:
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": api.title, "version": api.version},
        "x-sume": {
            "format": layout.FORMAT,
            "source": "a reconstruction from public evidence" if api.reconstruction else source,
            "reconstruction": api.reconstruction,
            "snapshot_sha256": snapshot_sha256,
        },
        "paths": {},
        "components": {"schemas": deepcopy(dict(api.models))},
    }
    for route in api.routes:
        layout.add_operation(document, route.method, _path(route), deepcopy(route.operation))
    return document


def _path(route: Route) -> str:
    """Return the path with our names for its placeholders, which are the first arguments."""
    names = (each.name for each in route.arguments.values())
    return PLACEHOLDER.sub(lambda _: f"{{{next(names)}}}", bare_path(route.path))


def keep_published(new: Json, old: Json, overlay: Overlay, remove: Sequence[str]) -> list[Note]:
    """Add to `new` what only `old` has, except what `remove` matches."""
    patterns = [pattern.strip() for pattern in remove]
    keeper = _Keeper(patterns)
    owners = {
        name: owner
        for owner, model in layout.models(new).items()
        for name in (owner, *extension(model).get("aliases", ()))
    }
    # A published model may now be an alias of another one.
    old = renamed(old, owners)

    keeper.keep_methods(new, old, overlay)
    keeper.keep_models(layout.models(new), layout.models(old), owners)
    new["paths"] = dict(sorted(new["paths"].items()))

    if unused := [pattern for pattern in patterns if pattern not in keeper.used]:
        raise CodegenError(
            f"--remove {unused[0]} matches nothing that is kept. Use a name from the drift report. "
            "What Sume's document still has cannot be removed."
        )
    if missing := set(models_in(new)) - set(layout.models(new)):
        raise CodegenError(
            f"The model {min(missing)} cannot be removed, because a kept method or field uses it. "
            "Remove that too."
        )
    return keeper.kept


class _Keeper:
    def __init__(self, patterns: list[str]) -> None:
        self.kept: list[Note] = []
        self._patterns = patterns
        self.used: set[str] = set()

    def _keeps(self, name: str, what: str) -> bool:
        """Record that `name`, such as `jobs.list:limit`, is kept. Return False if it is removed."""
        matches = {pattern for pattern in self._patterns if fnmatchcase(name, pattern)}
        self.used |= matches
        if not matches:
            self.kept.append(Note(name, what))
        return not matches

    def keep_methods(self, new: Json, old: Json, overlay: Overlay) -> None:
        current = {extension(each)["key"]: each for _, _, each in layout.operations(new)}
        for method, path, published in layout.operations(old):
            key = extension(published)["key"]
            if key in current:
                self._keep_parameters(current[key], published)
                self._keep_body(current[key], published)
                self._keep_return_type(current[key], published)
            elif self._keeps(published["operationId"], "method"):
                published["deprecated"] = published["x-sume"]["dropped"] = True
                # The overlay can still correct a route that the document no longer has.
                published["x-sume"] = apply_rule(published["x-sume"], method, overlay.rule(key))
                layout.add_operation(new, method, path, published)

    def _keep_parameters(self, new: Json, old: Json) -> None:
        present = {(each["in"], each["name"]) for each in new["parameters"]}
        for each in old["parameters"]:
            if each["in"] == "path" or (each["in"], each["name"]) in present:
                continue
            name = extension(each).get("name", each["name"])
            if self._keeps(f"{new['operationId']}:{name}", "argument"):
                new["parameters"].append({**_mark_dropped(each), "required": False})

    def _keep_body(self, new: Json, old: Json) -> None:
        if not (published := layout.body_arguments(old)):
            return
        prefix, old_body = f"{new['operationId']}:", old["requestBody"]
        was_whole = published[0].location == "content"
        is_whole = "name" in extension(new.get("requestBody", {}))
        if was_whole or is_whole:
            if was_whole != is_whole and self._keeps(f"{prefix}body", "arguments for the body"):
                new["requestBody"] = old_body
            return
        empty = {"type": "object", "required": [], "properties": {}}
        no_fields = {**old_body, "content": {content_of(old_body)[0]: {"schema": empty}}}
        body = new.get("requestBody", no_fields)
        if self._keep_fields(content_of(body)[1], published, prefix, "argument"):
            new["requestBody"] = body

    def _keep_return_type(self, new: Json, old: Json) -> None:
        """Keep a method from changing between an iterator, a model and plain JSON."""
        now, was, name = new["x-sume"], old["x-sume"], f"{new['operationId']}:return"
        if now["paid"] or not {now["reply"], was["reply"]} <= {"json", "undeclared"}:
            return
        if now["pages"] and was["pages"]:
            changed = _changes_access(was["pages"]["item"], now["pages"]["item"])
        else:
            changed = now["pages"] != was["pages"]
        retyped = not was["pages"] and _changes_access(*(layout.reply_of(e)[1] for e in (old, new)))
        if (changed or retyped) and self._keeps(name, "return type"):
            if changed:
                now["pages"] = was["pages"]
            if retyped:
                now["reply"], new["responses"] = was["reply"], old["responses"]

    def keep_models(self, new: Json, old: Json, owners: dict[str, str]) -> None:
        """Keep the dropped models, aliases and fields. `owners` maps each new name to its class."""
        for name, published in old.items():
            aliases = extension(published).pop("aliases", ())
            # An alias may have become a class of its own again.
            for owner in dict.fromkeys(owners[each] for each in (name, *aliases) if each in owners):
                self._keep_model_fields(owner, new[owner], published)
            if name not in owners:
                if not self._keeps(name, "model"):
                    continue
                new[name] = _mark_dropped(published)
            for alias in aliases:
                if alias not in owners and self._keeps(alias, "model"):
                    model = new[owners.get(name, name)]
                    model.setdefault("x-sume", {}).setdefault("aliases", []).append(alias)

    def _keep_model_fields(self, name: str, new: Json, old: Json) -> None:
        kept = self._keep_fields(new, layout.fields(old), f"{name}.", "field")
        if layout.is_input(new):
            return
        # A reply's field keeps its exact type. If a reply lacks it, it reads as `UNSET`.
        new["required"] += [each.wire_name for each in kept if each.required]
        for each in layout.fields(new):
            was = old["properties"].get(each.wire_name, each.schema)
            if _changes_access(was, each.schema) and self._keeps(f"{name}.{each.name}", "type"):
                new["properties"][each.wire_name] = was

    def _keep_fields(self, new: Json, old: list[Value], prefix: str, what: str) -> list[Value]:
        """Add the missing fields as optional ones, and return them."""
        taken = {each.name for each in layout.fields(new)}
        missing = (e for e in old if e.wire_name not in new["properties"] and e.name not in taken)
        kept = [each for each in missing if self._keeps(prefix + each.name, what)]
        new["properties"] |= {each.wire_name: _mark_dropped(each.node) for each in kept}
        return kept


def _mark_dropped(node: Json) -> Json:
    if not extension(node).get("dropped"):
        node["description"] = f"{DROPPED_NOTE} {node.get('description', '')}".strip()
        node["deprecated"] = node.setdefault("x-sume", {})["dropped"] = True
    return node


def _changes_access(old: Json, new: Json) -> bool:
    """Say whether `value.field` would have to become `value["field"]`, or the reverse."""
    return any(models_in(a) and _is_plain(b) for a, b in ((old, new), (new, old)))


def _is_plain(schema: Json) -> bool:
    """Say whether a schema allows an object, but has no model for it."""
    return not models_in(schema) and any(
        _is_plain(each["items"]) if "items" in each else kind(each) in ("object", "any")
        for each in variants(schema)
    )
