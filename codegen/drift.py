"""The drift report: what a new document changes. Changes about money come first."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from codegen import layout
from codegen.document import Json
from codegen.emit.text import code_span, markdown
from codegen.layout import Value
from codegen.routes import Api, Note, Route, names_a_job
from codegen.shapes import kind, union, variants


def report(old: Api, new: Api, kept: Sequence[Note] = ()) -> str:
    before, after = ({each.metadata["key"]: each for each in api.routes} for api in (old, new))
    added = [route for key, route in after.items() if key not in before]
    removed = [route for key, route in before.items() if key not in after]
    in_both = [(before[key], route) for key, route in after.items() if key in before]
    fields = _FieldChanges(old, new)
    for was, now in in_both:
        fields.compare(was, now)

    sections = {
        "Writes that need a cap or `paid=False`, until the overlay's `rules` have one of these": [
            _overlay_lines(route) for route in new.routes if route.metadata["may_be_free"]
        ],
        "Changes in what is paid or capped": [*_payment_changes(new, in_both, added, removed)],
        "Kept for released programs, until you pass the name to `--remove`": _notes(kept),
        "Routes removed": [_title(route) for route in removed],
        "Routes added": [_title(route) for route in added],
        "Fields removed": fields.removed,
        "Fields retyped": fields.retyped,
        "Fields added": fields.added,
        "Overlay entries that are no longer needed": _notes(new.unneeded_entries),
        "Typed loosely, or only partly supported": _notes(new.notes),
    }
    paid = sum(map(_is_paid, new.routes))
    lines = [
        "# Drift report",
        "",
        f"{len(new.routes)} operations, {paid} of them paid, and {len(new.models)} models. "
        f"{len(added)} routes added, {len(removed)} removed.",
    ]
    for heading, entries in sections.items():
        if entries:
            lines += ["", f"## {heading} ({len(entries)})", "", *(f"- {each}" for each in entries)]
    return "\n".join(lines) + "\n"


def _title(route: Route) -> str:
    return f"{code_span(str(route))} (`{route.operation['operationId']}`)"


def _notes(notes: Sequence[Note]) -> list[str]:
    return [f"{code_span(place)}: {markdown(reason)}" for place, reason in dict.fromkeys(notes)]


def _overlay_lines(route: Route) -> str:
    name = str(route)
    # YAML reads some characters of a path as its own, unless they are quoted.
    name = name if re.fullmatch(r"\w+ [\w/{}.-]+", name, re.ASCII) else json.dumps(name)
    lines = (code_span(f"{name}: {{paid: {paid}}}") for paid in ("true", "false"))
    return f"`{route.operation['operationId']}`: {' or '.join(lines)}"


def _is_paid(route: Route) -> bool:
    return bool(route.metadata["paid"] and not route.metadata["may_be_free"])


def _payment_changes(
    api: Api, in_both: list[tuple[Route, Route]], added: list[Route], removed: list[Route]
) -> Iterator[str]:
    for was, now in in_both:
        if (before := _payment(was)) != (after := _payment(now)):
            yield f"{_title(now)} was {before}, and is now {after}{_reasons(now, api)}"
    for route in filter(_is_paid, added):
        yield f"{_title(route)} is new and {_payment(route)}{_reasons(route, api)}"
    for route in filter(_is_paid, removed):
        yield f"{_title(route)} was paid, and is no longer in the document."


def _payment(route: Route) -> str:
    resend = "resendable" if route.metadata["resendable"] else "not resendable"
    cap = "sent to Sume" if route.metadata["cap_in_body"] else "checked locally"
    if route.metadata["may_be_free"]:
        return "paid unless `paid=False`"
    return f"paid (cap {cap}, {resend})" if route.metadata["paid"] else f"free ({resend})"


def _reasons(route: Route, api: Api) -> str:
    if not _is_paid(route):
        return "."
    because = f", because {' and '.join(route.signs) or 'the overlay says so'}."
    if route.metadata["reply"] in ("text", "stream"):
        return f"{because} Its reply is not JSON, so its receipt has no job to wait for."
    if not names_a_job(route, api.models):
        return f"{because} Its reply names no job: is it really paid?"
    return because


class _FieldChanges:
    """Compares fields by their position, so renaming or inlining a schema is not a change."""

    def __init__(self, old: Api, new: Api) -> None:
        self._old, self._new = old.models, new.models
        self.added: list[str] = []
        self.removed: list[str] = []
        self.retyped: list[str] = []
        # A model that many routes share is reported only under the first one.
        self._seen: set[tuple[frozenset[str], frozenset[str]]] = set()

    def compare(self, was: Route, now: Route) -> None:
        if (before := _media_summary(was)) != (after := _media_summary(now)):
            self.retyped.append(f"{_title(now)}: {markdown(before)}, now {markdown(after)}")
        queue = deque([(f"{now} ", _parts(was), _parts(now))])
        while queue:
            prefix, old, new = queue.popleft()
            self.removed += [code_span(prefix + name) for name in old if name not in new]
            for name, field in new.items():
                place = prefix + name
                if name not in old:
                    self.added.append(code_span(place) + (" (required)" if field.required else ""))
                    continue
                if changes := "; ".join(_changes(old[name], field)):
                    self.retyped.append(f"{code_span(place)}: {changes}")
                olds, news = (layout.models_in(each.schema) for each in (old[name], field))
                if olds and news and (pair := (frozenset(olds), frozenset(news))) not in self._seen:
                    self._seen.add(pair)
                    held, holds = (union(map(layout.reference, each)) for each in (olds, news))
                    queue.append((f"{place}.", self._old.fields(held), self._new.fields(holds)))


def _media_summary(route: Route) -> str:
    body = layout.content_of(route.operation.get("requestBody", {}))[0] or "no body"
    returned = "pages" if route.metadata["pages"] else route.metadata["reply"]
    return f"takes {body} and returns {returned}"


def _parts(route: Route) -> Mapping[str, Value]:
    return {key.replace(":", ".", 1): each for key, each in route.slots.items()}


def _changes(old: Value, new: Value) -> Iterator[str]:
    if describe(old.schema) != describe(new.schema):
        yield f"{describe(old.schema)}, now {describe(new.schema)}"
    if old.required != new.required:
        yield "now required" if new.required else "now optional"
    before, after = set(_enum_values(old.schema)), set(_enum_values(new.schema))
    for verb, values in (("loses", before - after), ("gains", after - before)):
        if values:
            yield f"{verb} {', '.join(map(code_span, sorted(values)))}"


def describe(shape: Json) -> str:
    """Name a shape's type for a reader, leaving out its fields and values."""
    match shape:
        case {"items": items}:
            return f"list of ({describe(items)})"
        case {"additionalProperties": values}:
            return f"map of ({describe(values)})"
        case {"anyOf": options}:
            return " or ".join(sorted(set(map(describe, options))))
    return "object" if "$ref" in shape else kind(shape)


def _enum_values(shape: Json) -> Iterator[str]:
    for variant in variants(shape):
        yield from map(str, variant.get("enum", ()))
        if inner := variant.get("items") or variant.get("additionalProperties"):
            yield from _enum_values(inner)
