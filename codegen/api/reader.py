"""Reads a document's operations as routes. No operation is ever left out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from codegen.api import content, parameters, payment
from codegen.api.context import Context
from codegen.api.routes import Api, Note, Route
from codegen.spec.document import CAP_FIELD, Json, mapping, operations, text_of, with_full_paths
from codegen.spec.overlay import Overlay, Rule, key_of

_STATUS = re.compile(r"[1-5](\d\d|XX)|default", re.IGNORECASE | re.ASCII)


def read_api(document: Json, overlay: Overlay) -> Api:
    document = with_full_paths(document)
    context = Context(overlay.apply(document))
    declared = [_read(context, *operation) for operation in operations(context.document)]
    common_signs = _common_signs(document, overlay, declared)
    declared = [payment.ignore_common_signs(route, common_signs) for route in declared]
    rules = {key_of(name): rule for name, rule in overlay.rules.items()}
    info = mapping(document.get("info"))
    reconstruction = info.get("x-reconstruction") is True
    return Api(
        title=text_of(info.get("title")),
        version=str(info.get("version", "")),
        reconstruction=reconstruction,
        routes=[
            _without_cap_argument(_apply_rule(each, rules.get(each.key, Rule())))
            for each in declared
        ],
        notes=list(dict.fromkeys(context.notes)),
        unneeded_entries=list(_unneeded_entries(document, overlay, declared, reconstruction)),
    )


def _read(context: Context, method: str, path: str, operation: Json) -> Route:
    """Read an operation as the document declares it, before any rule of the overlay."""
    place = f"{method} {path}"
    if operation["servers"]:
        context.note(place, "it names servers of its own, but is sent to the base URL")
    declared = parameters.declare(context, path, operation, place)
    body, fields = content.read_body(context, operation.get("requestBody"), f"{place} body")
    arguments = [
        *parameters.placeholders(context, path, declared, place),
        *fields,
        *parameters.options(context, declared, place),
    ]
    responses = {
        status.strip().upper(): context.follow(response, f"{place} {status}")
        for status, response in sorted(mapping(operation.get("responses")).items())
        if _STATUS.fullmatch(status.strip())
    }
    reply = content.read_reply(context, method, responses, f"{place} reply")
    keyed = ("header", "idempotency-key") in declared
    return Route(
        method=method,
        path=path,
        summary=text_of(operation.get("summary")),
        description=text_of(operation.get("description")),
        deprecated=operation.get("deprecated") is True,
        arguments=tuple(arguments),
        body=body,
        reply=reply,
        error=content.read_error(context, responses, f"{place} error"),
        responses=content.list_responses(responses),
        pages=payment.find_pages(path, arguments, reply.shape),
        payment=payment.infer(method, path, body, reply, set(responses), keyed=keyed),
    )


def _common_signs(document: Json, overlay: Overlay, declared: list[Route]) -> set[str]:
    """Return the signs of payment that appear on every write that we know to be free."""
    free = {key_of(name) for name, rule in overlay.rules.items() if rule.paid is False}
    called = set(map(key_of, overlay.needs)) - set(map(key_of, overlay.lacking(document)))
    signs = [set(route.payment.reasons) for route in declared if route.key in free & called]
    return set.intersection(*signs) if signs else set()


def _apply_rule(route: Route, rule: Rule) -> Route:
    ruled = payment.apply_rule(route.payment, rule, route.reply)
    # Each page of a paid route would be another purchase.
    return replace(route, payment=ruled, pages=None if ruled.paid else rule.pages or route.pages)


def _without_cap_argument(route: Route) -> Route:
    """The client puts the cap in the body, so it is not one of the method's fields."""
    if not route.payment.cap_in_body:
        return route
    others = tuple(each for each in route.arguments if each.key != f"body:{CAP_FIELD}")
    return replace(route, arguments=others)


def _unneeded_entries(
    document: Json, overlay: Overlay, declared: list[Route], reconstruction: bool
) -> Iterator[Note]:
    lacking = overlay.lacking(document)
    for name in overlay.additions:
        if name not in lacking:
            yield Note(name, "the document has it now")
    routes = {route.key: route for route in declared}
    for name, rule in overlay.rules.items():
        if (route := routes.get(key_of(name))) is None:
            yield Note(name, "no such route")
            continue
        ruled, route = _apply_rule(route, rule), _apply_rule(route, Rule())
        # A rule is still needed if only our own reconstruction agrees with it.
        if (ruled.payment, ruled.pages) == (route.payment, route.pages) and not reconstruction:
            yield Note(name, "the document says the same as the rule")
