"""Reading a document's operations into routes. None is ever left out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast
from urllib.parse import parse_qsl

from codegen.api import guard
from codegen.api.normalise import Normaliser
from codegen.api.routes import CAP_FIELD, Api, Argument, Body, Location, Note, Reply, Route, Style
from codegen.api.shapes import (
    ANY,
    FILE,
    NULL,
    STRING,
    Array,
    Map,
    Record,
    Shape,
    fields_of,
    union,
    variants,
)
from codegen.spec.document import (
    PLACEHOLDER,
    Json,
    bare_path,
    mapping,
    operations,
    prose,
    resolve,
    route_key,
)
from codegen.spec.overlay import Overlay, Rule, key_of

#: The client sets these, so no caller may.
_TRANSPORT_HEADERS = ("accept", "content-length", "content-type", "host")
_OWN_HEADERS = ("authorization", "idempotency-key", "x-api-key", *_TRANSPORT_HEADERS)
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_SEPARATORS: dict[str, Style] = {"spaceDelimited": " ", "pipeDelimited": "|"}


def read_api(document: Json, overlay: Overlay) -> Api:
    reader = _Reader(overlay.apply(document), overlay)
    routes = [reader.route(*operation) for operation in operations(reader.document)]
    info = mapping(document.get("info"))
    reconstruction = info.get("x-reconstruction") is True
    present = {route.key for route in routes}
    lacking = overlay.lacking(document)
    needless = [
        *(
            Note(each, "the document has it now")
            for each in overlay.additions
            if each not in lacking
        ),
        *(Note(each, "no such route") for each in overlay.rules if key_of(each) not in present),
        # That our own reconstruction agrees with a rule says nothing about Sume's document.
        *([] if reconstruction else reader.agreed),
    ]
    title, version = prose(info.get("title")), str(info.get("version", ""))
    return Api(title, version, reconstruction, routes, list(dict.fromkeys(reader.notes)), needless)


class _Reader:
    def __init__(self, document: Json, overlay: Overlay) -> None:
        self.document = document
        self.notes: list[Note] = []
        self.agreed: list[Note] = []
        self._rules = {key_of(route): rule for route, rule in overlay.rules.items()}
        self._inputs = Normaliser(document, self.notes, is_input=True)
        self._outputs = Normaliser(document, self.notes, is_input=False)
        schemes = mapping(mapping(document.get("components")).get("securitySchemes"))
        self._credentials = {
            (str(scheme.get("in")), prose(scheme.get("name")).lower())
            for scheme in map(mapping, schemes.values())
        }

    def route(self, method: str, path: str, operation: Json) -> Route:
        place = f"{method} {path}"
        declared = _written_into(path) | self._parameters(operation, place)
        responses = {
            status.upper(): self._follow(response, f"{place} {status}")
            for status, response in sorted(mapping(operation.get("responses")).items())
        }
        body, fields = self._body(operation.get("requestBody"), f"{place} body")
        arguments = [
            *self._placeholders(path, declared, place),
            *fields,
            *self._options(declared, place),
        ]
        if operation["servers"]:
            self.notes.append(Note(place, "it names servers of its own, but goes to the base URL"))
        reply = self._reply(method, responses, f"{place} reply")

        keyed = ("header", "idempotency-key") in declared
        inferred = guard.infer(method, path, body, reply, set(responses), keyed=keyed)
        found = guard.find_pages(path, arguments, reply.shape) if not inferred.paid else None
        rule = self._rules.get(route_key(method, path), Rule())
        verdict, pages = guard.overrule(inferred, rule), rule.pages or found
        if rule != Rule() and (verdict, pages) == (inferred, found):
            self.agreed.append(Note(place, "the document says the same as the rule"))
        if verdict.cap_in_body:
            arguments = [each for each in arguments if each.key != f"body:{CAP_FIELD}"]

        return Route(
            method=method,
            path=path,
            summary=prose(operation.get("summary")),
            description=prose(operation.get("description")),
            deprecated=operation.get("deprecated") is True,
            arguments=tuple(arguments),
            body=body,
            reply=reply,
            error=self._error(responses, f"{place} error"),
            pages=None if verdict.paid else pages,
            guard=verdict,
        )

    def _follow(self, value: Any, place: str) -> Json:
        target = resolve(self.document, value)
        if target is None:
            self.notes.append(Note(place, f"left untyped: the $ref {value['$ref']} leads nowhere"))
        return target or {}

    def _parameters(self, operation: Json, place: str) -> dict[tuple[str, str], Json]:
        declared = {}
        for each in operation["parameters"]:
            parameter = self._follow(each, f"{place} parameter")
            location, name = prose(parameter.get("in")).lower(), prose(parameter.get("name"))
            if name and location in ("path", "query", "header", "cookie"):
                declared[location, name.lower() if location == "header" else name] = parameter
            elif parameter:
                self.notes.append(Note(f"{place} parameter", f"{name!r} has no name or no place"))
        return declared

    def _placeholders(
        self, path: str, declared: dict[tuple[str, str], Json], place: str
    ) -> Iterator[Argument]:
        # The path has the last word: a placeholder may be undeclared, or a parameter unused.
        for position, name in enumerate(PLACEHOLDER.findall(bare_path(path))):
            argument = self._parameter("path", name, declared.get(("path", name), {}), place)
            shape = union(each for each in variants(argument.shape) if each not in (ANY, NULL))
            shape = shape if variants(shape) else STRING
            yield replace(argument, shape=shape, required=True, position=position)

    def _options(self, declared: dict[tuple[str, str], Json], place: str) -> Iterator[Argument]:
        for (location, name), parameter in declared.items():
            is_ours = location == "header" and name in _OWN_HEADERS
            if (
                location != "path"
                and not is_ours
                and (location, name.lower()) not in self._credentials
            ):
                yield self._parameter(
                    cast(Location, location), prose(parameter["name"]), parameter, place
                )

    def _parameter(self, location: Location, name: str, parameter: Json, place: str) -> Argument:
        media_type, media = _pick(mapping(parameter.get("content")))
        schema = (media or parameter).get("schema")
        shape = self._inputs.shape(schema, f"{place} {location}.{name}")
        return Argument(
            location,
            name,
            shape,
            required=parameter.get("required") is True,
            description=prose(parameter.get("description") or mapping(schema).get("description")),
            style="json" if _is_json(media_type) else _style(location, parameter, shape),
        )

    def _body(self, value: Any, place: str) -> tuple[Body | None, list[Argument]]:
        if not value:
            return None, []
        declared = self._follow(value, place)
        content = mapping(declared.get("content"))
        media_type, media = _pick(content or {"application/json": {}})
        if len(content) > 1:
            self.notes.append(Note(place, f"sent as {media_type}, of {len(content)} media types"))
        required = declared.get("required") is True
        description = prose(declared.get("description"))

        if media_type == "*/*" and media.get("schema"):
            shape = self._inputs.shape(media["schema"], place)
            media_type = media_type if shape in (FILE, STRING) else "application/json"
        if not _is_json(media_type) and media_type not in _FORMS:
            shape = FILE if not media_type.startswith("text/") else union([STRING, FILE])
            media_type = "application/octet-stream" if "*" in media_type else media_type
            whole = Argument("content", "content", shape, True, description)
            return Body(media_type, is_object=False, required=True), [whole]

        shape = self._inputs.shape(media.get("schema"), place)
        kinds = {type(each) for each in variants(shape) if each != NULL}
        fields = fields_of(shape)
        is_object = kinds <= {Record, Map} or media_type in _FORMS
        body = Body(media_type, is_object, required, has_cap=CAP_FIELD in fields)
        if Record not in kinds or not (is_object or body.has_cap):
            # An object with no declared fields may be empty, so it is never a required argument.
            return body, [
                Argument("content", "body", shape, required and not is_object, description)
            ]
        if sum(isinstance(each, Record) for each in variants(shape)) > 1:
            self.notes.append(Note(place, "a union of objects, whose fields are offered together"))
        optional = declared.get("required") is False
        return replace(body, is_object=True), [
            Argument("body", name, field.shape, field.required and not optional, field.description)
            for name, field in fields.items()
        ]

    def _reply(self, method: str, responses: dict[str, Json], place: str) -> Reply:
        successes = {status: each for status, each in responses.items() if status.startswith("2")}
        if method == "HEAD" or (successes and set(successes) <= {"204", "205"}):
            return Reply("nothing")
        offered = [mapping(response.get("content")) for response in successes.values()]
        picked = [_pick(content) for content in offered if content]
        if not picked:
            return Reply("undeclared")
        media_type, _ = _pick(dict(picked))
        if others := {_essence(each) for content in offered for each in content} - {media_type}:
            self.notes.append(Note(place, f"read as {media_type}, not {', '.join(sorted(others))}"))
        if media_type == "*/*":
            return Reply("undeclared")
        if not _is_json(media_type):
            is_text = media_type.startswith("text/") and media_type != "text/event-stream"
            return Reply("text" if is_text else "stream", media_type=media_type)
        shapes = [
            self._outputs.shape(media.get("schema"), place)
            for name, media in picked
            if _is_json(name)
        ]
        return Reply("json", union(shapes if all(offered) else [*shapes, NULL]), media_type)

    def _error(self, responses: dict[str, Json], place: str) -> Shape:
        for status, response in responses.items():
            media_type, media = _pick(mapping(response.get("content")))
            if status.startswith(("4", "5", "DEFAULT")) and _is_json(media_type):
                return self._outputs.shape(media.get("schema"), place)
        return ANY


def _written_into(path: str) -> dict[tuple[str, str], Json]:
    """Declare the query that some documents write into a path: `/search?kind=all&q={q}`."""
    query = path.partition("#")[0].partition("?")[2]
    return {
        ("query", name): {
            "name": name,
            "required": True,
            "schema": {"type": "string"} if PLACEHOLDER.search(value) else {"const": value},
        }
        for name, value in parse_qsl(query, keep_blank_values=True)
    }


def _essence(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _is_json(media_type: str) -> bool:
    # `application/stream+json` is a sequence of texts, whatever its suffix says.
    return media_type.endswith(("/json", "+json")) and "stream" not in media_type


def _pick(content: Json) -> tuple[str, Json]:
    """Choose among media types: JSON, then a form, then the first."""
    options = [(_essence(name), mapping(media)) for name, media in content.items()]
    return min(
        options,
        key=lambda each: (
            each[0] != "application/json",
            not _is_json(each[0]),
            each[0] not in _FORMS,
        ),
        default=("", {}),
    )


def _style(location: Location, parameter: Json, shape: Shape) -> Style:
    kinds = {type(each) for each in variants(shape)}
    if not kinds & {Array, Map, Record}:
        return "plain"
    style = str(parameter.get("style", "form"))
    if location != "query":
        return ","
    if style == "deepObject":
        return "plain"
    if parameter.get("explode", style == "form"):
        return "spread" if kinds & {Map, Record} else "plain"
    return _SEPARATORS.get(style, ",")
