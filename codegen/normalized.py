"""
Writes `openapi.normalized.json`: the whole published API, and the generator's only input.

Sume's document is known to leave out live routes. The committed normalized document says what is
published, and whatever the new one lacks is copied from it. Only `--remove` deletes anything.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from codegen import layout
from codegen.document import CAP_FIELD, PLACEHOLDER, Json, bare_path
from codegen.errors import CodegenError
from codegen.layout import DROPPED_NOTE, Value, content_of, extension
from codegen.names import Method, Model, NamedApi
from codegen.overlay import Overlay, Rule
from codegen.routes import Argument, Body, Note, Payment, Route, apply_rule, page_item
from codegen.shapes import FILE, STRING, Array, Choice, Field, Map, Record, Scalar, Shape, Union

#: How OpenAPI spells each of our styles, for a query parameter that is not a plain value.
_QUERY_STYLES: dict[str, Json] = {
    "spread": {"style": "form", "explode": True},
    ",": {"style": "form", "explode": False},
    " ": {"style": "spaceDelimited", "explode": False},
    "|": {"style": "pipeDelimited", "explode": False},
}


def export(named_api: NamedApi, snapshot_sha256: str) -> Json:
    api, exporter = named_api.api, _Exporter(named_api)
    source = "a reconstruction from public evidence" if api.reconstruction else None
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": api.title, "version": api.version},
        "x-sume": {
            "format": layout.FORMAT,
            "source": source or named_api.lock.source,
            "reconstruction": api.reconstruction,
            "snapshot_sha256": snapshot_sha256,
        },
        "paths": {},
        "components": {
            "schemas": {model.name: exporter.model(model) for model in named_api.models.values()}
        },
    }
    for method in named_api.methods:
        layout.add_operation(document, method.route.method, _path(method), exporter.method(method))
    return document


def _path(method: Method) -> str:
    """Return the path with our names for its placeholders, so that upstream can rename them."""
    names = (method.arguments[a.key] for a in method.route.arguments if a.location == "path")
    return PLACEHOLDER.sub(lambda _: f"{{{next(names)}}}", bare_path(method.route.path))


def _flags(payment: Payment) -> Json:
    return {flag: getattr(payment, flag) for flag in layout.FLAGS}


def _present(**entries: object) -> Json:
    """Return the entries that have a value, which keeps the document short."""
    return {key: value for key, value in entries.items() if value}


def _extension(**entries: object) -> Json:
    return {"x-sume": present} if (present := _present(**entries)) else {}


class _Exporter:
    def __init__(self, named_api: NamedApi) -> None:
        self._named_api = named_api

    def model(self, model: Model) -> Json:
        return {
            **_present(description=model.record.description),
            **self._object(model.record.fields, model.fields),
            **_extension(input=model.record.is_input, aliases=model.aliases),
        }

    def method(self, method: Method) -> Json:
        route = method.route
        pages = route.pages and {
            **route.pages.model_dump(mode="json"),
            "item": self._schema(page_item(route.reply.shape, route.pages)),
        }
        return {
            "operationId": method.dotted,
            "tags": [method.dotted.partition(".")[0]],
            **_present(
                summary=route.summary, description=route.description, deprecated=route.deprecated
            ),
            "x-sume": {
                "key": method.key,
                **_flags(route.payment),
                "reply": route.reply.kind,
                "pages": pages,
            },
            "parameters": [
                self._parameter(each, method.arguments[each.key])
                for each in route.arguments
                if each.location not in ("body", "content")
            ],
            **_present(requestBody=route.body and self._body(method, route.body)),
            "responses": self._responses(route),
        }

    def _parameter(self, argument: Argument, name: str) -> Json:
        wire_name = name if argument.location == "path" else argument.name
        schema = {"schema": self._schema(argument.shape)}
        style = _QUERY_STYLES.get(argument.style, {}) if argument.location == "query" else {}
        return {
            "name": wire_name,
            "in": argument.location,
            "required": argument.required,
            **_present(description=argument.description),
            **({"content": {"application/json": schema}} if argument.style == "json" else schema),
            **style,
            **_extension(
                name=name != wire_name and name, style=argument.style != "plain" and argument.style
            ),
        }

    def _body(self, method: Method, body: Body) -> Json:
        fields, names = {}, {}
        whole: Argument | None = None
        for each in method.route.arguments:
            if each.location == "content":
                whole = each
            elif each.location == "body":
                fields[each.name] = Field(each.shape, each.required, each.description)
                names[each.name] = method.arguments[each.key]
        if method.route.payment.cap_in_body:
            fields[CAP_FIELD] = Field(Scalar("number"))
        schema = self._schema(whole.shape) if whole else self._object(fields, names)
        return {
            **_present(description=whole and whole.description),
            "required": body.required,
            "content": {body.media_type: {"schema": schema}},
            "x-sume": {
                "object": body.is_object,
                **_present(name=whole and method.arguments[whole.key]),
            },
        }

    def _responses(self, route: Route) -> Json:
        reply = route.reply
        shape = {"json": reply.shape, "text": STRING, "stream": FILE}.get(reply.kind)
        success: Json = {"description": "The reply."}
        if shape is not None:
            success["content"] = {reply.media_type: {"schema": self._schema(shape)}}
        error = {"application/json": {"schema": self._schema(route.error)}}
        return {"2XX": success, "default": {"description": "An error.", "content": error}}

    def _object(self, fields: Mapping[str, Field], names: Mapping[str, str]) -> Json:
        properties = {
            wire_name: {
                **self._schema(field.shape),
                **_present(description=field.description),
                **_extension(name=names.get(wire_name) != wire_name and names.get(wire_name)),
            }
            for wire_name, field in fields.items()
        }
        required = [wire_name for wire_name, field in fields.items() if field.required]
        return {"type": "object", "required": required, "properties": properties}

    def _schema(self, shape: Shape) -> Json:
        match shape:
            case Scalar(type="any"):
                return {}
            case Scalar(type="file"):
                return {"type": "string", "format": "binary"}
            case Scalar():
                return {"type": shape.type, **dict(shape.limits)}
            case Choice():
                return {"type": shape.type, "enum": list(shape.values)}
            case Array():
                return {"type": "array", "items": self._schema(shape.item), **dict(shape.limits)}
            case Map():
                return {"type": "object", "additionalProperties": self._schema(shape.value)}
            case Union():
                # Several variants can share one model.
                distinct = {repr(each): each for each in map(self._schema, shape.variants)}
                options = list(distinct.values())
                return options[0] if len(options) == 1 else {"anyOf": options}
            case Record():
                return {"$ref": layout.SCHEMAS + self._named_api.model(shape).name}


# Keeping what is published


def keep_published(new: Json, old: Json, overlay: Overlay, remove: Sequence[str]) -> list[Note]:
    """Add to `new` what only `old` has, except what `remove` matches. This also changes `old`."""
    patterns = [pattern.strip() for pattern in remove]
    keeper = _Keeper(patterns)
    owners = {
        name: owner
        for owner, model in layout.models(new).items()
        for name in (owner, *extension(model).get("aliases", ()))
    }
    # A published model may now be an alias of another one.
    for reference in layout.references(old):
        name = layout.model_name(reference)
        reference["$ref"] = layout.SCHEMAS + owners.get(name, name)

    keeper.keep_methods(new, old, overlay)
    keeper.keep_models(layout.models(new), layout.models(old), owners)
    new["paths"] = dict(sorted(new["paths"].items()))

    if unused := [pattern for pattern in patterns if pattern not in keeper.used]:
        raise CodegenError(
            f"--remove {unused[0]} matches nothing that is kept. Use a name from the drift report. "
            "What Sume's document still has cannot be removed."
        )
    if missing := set(map(layout.model_name, layout.references(new))) - set(layout.models(new)):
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
                _apply_rule(published["x-sume"], method, overlay.rule(key))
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
        if extension(new).get("input"):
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
        new["properties"] |= {each.wire_name: _mark_dropped(each.schema) for each in kept}
        return kept


def _mark_dropped(node: Json) -> Json:
    if not extension(node).get("dropped"):
        node["description"] = f"{DROPPED_NOTE} {node.get('description', '')}".strip()
        node["deprecated"] = node.setdefault("x-sume", {})["dropped"] = True
    return node


def _apply_rule(metadata: Json, method: str, rule: Rule) -> None:
    """Let the overlay correct a route that the document no longer has."""
    published = Payment(**{flag: metadata.get(flag, False) for flag in layout.FLAGS})
    payment = apply_rule(published, method, rule)
    metadata |= _flags(payment) | ({"pages": None} if payment.paid else {})


def _changes_access(old: Json, new: Json) -> bool:
    """Say whether `value.field` would have to become `value["field"]`, or the reverse."""
    return any(any(layout.references(a)) and _is_plain(b) for a, b in ((old, new), (new, old)))


def _is_plain(schema: Json) -> bool:
    """Say whether a schema allows an object, but has no model for it."""
    if any(layout.references(schema)):
        return False
    if "items" in schema:
        return _is_plain(schema["items"])
    if "anyOf" in schema:
        return any(map(_is_plain, schema["anyOf"]))
    return schema.get("type") in ("object", None)
