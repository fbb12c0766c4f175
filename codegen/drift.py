"""The drift report: what a new document changes. Changes about money come first."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from codegen.emit.text import code_span, markdown
from codegen.names import Method, NamedApi
from codegen.routes import Note, Payment, Route, names_a_job
from codegen.shapes import (
    Array,
    Choice,
    Field,
    Map,
    Record,
    Shape,
    describe,
    fields_of,
    records_in,
    union,
    variants,
)


def report(old: NamedApi, new: NamedApi, kept: Sequence[Note] = ()) -> str:
    before = {method.key: method for method in old.methods}
    after = {method.key: method for method in new.methods}
    added = [method for key, method in after.items() if key not in before]
    removed = [method for key, method in before.items() if key not in after]
    in_both = [(before[key], method) for key, method in after.items() if key in before]
    fields = _FieldChanges()
    for was, now in in_both:
        fields.compare(was, now)

    sections = {
        "Writes that need a cap or `paid=False`, until the overlay's `rules` have one of these": [
            _overlay_lines(method) for method in new.methods if method.route.payment.may_be_free
        ],
        "Changes in what is paid or capped": [*_payment_changes(in_both, added, removed)],
        "Kept for released programs, until you pass the name to `--remove`": _notes(kept),
        "Routes removed": [_title(method) for method in removed],
        "Routes added": [_title(method) for method in added],
        "Fields removed": fields.removed,
        "Fields retyped": fields.retyped,
        "Fields added": fields.added,
        "Overlay entries that are no longer needed": _notes(new.api.unneeded_entries),
        "Typed loosely, or only partly supported": _notes(new.api.notes),
    }
    paid = sum(bool(method.route.payment.reasons) for method in new.methods)
    lines = [
        "# Drift report",
        "",
        f"{len(new.methods)} operations, {paid} of them paid, and {len(new.models)} models. "
        f"{len(added)} routes added, {len(removed)} removed.",
    ]
    for heading, entries in sections.items():
        if entries:
            lines += ["", f"## {heading} ({len(entries)})", "", *(f"- {each}" for each in entries)]
    return "\n".join(lines) + "\n"


def _title(method: Method) -> str:
    return f"{code_span(str(method.route))} (`{method.dotted}`)"


def _notes(notes: Sequence[Note]) -> list[str]:
    return [f"{code_span(place)}: {markdown(reason)}" for place, reason in notes]


def _overlay_lines(method: Method) -> str:
    route = str(method.route)
    # YAML reads some characters of a path as its own, unless they are quoted.
    route = route if re.fullmatch(r"\w+ [\w/{}.-]+", route, re.ASCII) else json.dumps(route)
    lines = (code_span(f"{route}: {{paid: {paid}}}") for paid in ("true", "false"))
    return f"`{method.dotted}`: {' or '.join(lines)}"


def _payment_changes(
    in_both: list[tuple[Method, Method]], added: list[Method], removed: list[Method]
) -> Iterator[str]:
    for was, now in in_both:
        if (before := _payment_summary(was.route.payment)) != (
            after := _payment_summary(now.route.payment)
        ):
            yield f"{_title(now)} was {before}, and is now {after}{_reasons(now.route)}"
    for method in added:
        if method.route.payment.reasons:
            summary = _payment_summary(method.route.payment)
            yield f"{_title(method)} is new and {summary}{_reasons(method.route)}"
    for method in removed:
        if method.route.payment.reasons:
            yield f"{_title(method)} was paid, and is no longer in the document."


def _payment_summary(payment: Payment) -> str:
    resend = "resendable" if payment.resendable else "not resendable"
    if payment.may_be_free:
        return "paid unless `paid=False`"
    if not payment.paid:
        return f"free ({resend})"
    return f"paid (cap {'sent to Sume' if payment.cap_in_body else 'checked locally'}, {resend})"


def _reasons(route: Route) -> str:
    if not route.payment.reasons:
        return "."
    because = f", because {' and '.join(route.payment.reasons)}."
    if route.reply.kind in ("text", "stream"):
        return f"{because} Its reply is not JSON, so its receipt has no job to wait for."
    if not names_a_job(route.reply.shape):
        return f"{because} Its reply names no job: is it really paid?"
    return because


class _FieldChanges:
    """Compares fields by their position, so renaming or inlining a schema is not a change."""

    def __init__(self) -> None:
        self.added: list[str] = []
        self.removed: list[str] = []
        self.retyped: list[str] = []
        # A model that many routes share is reported only under the first one.
        self._seen: set[tuple[frozenset[Record], frozenset[Record]]] = set()

    def compare(self, was: Method, now: Method) -> None:
        if (before := _media_summary(was.route)) != (after := _media_summary(now.route)):
            self.retyped.append(f"{_title(now)}: {markdown(before)}, now {markdown(after)}")
        queue = deque([(f"{now.route} ", _parts(was.route), _parts(now.route))])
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
                olds, news = (tuple(records_in(each.shape)) for each in (old[name], field))
                if olds and news and (pair := (frozenset(olds), frozenset(news))) not in self._seen:
                    self._seen.add(pair)
                    queue.append((f"{place}.", fields_of(union(olds)), fields_of(union(news))))


def _media_summary(route: Route) -> str:
    body = route.body.media_type if route.body else "no body"
    return f"takes {body} and returns {'pages' if route.pages else route.reply.kind}"


def _parts(route: Route) -> Mapping[str, Field]:
    arguments = {a.key.replace(":", ".", 1): Field(a.shape, a.required) for a in route.arguments}
    return {**arguments, "reply": Field(route.reply.shape), "error": Field(route.error)}


def _changes(old: Field, new: Field) -> Iterator[str]:
    if describe(old.shape) != describe(new.shape):
        yield f"{describe(old.shape)}, now {describe(new.shape)}"
    if old.required != new.required:
        yield "now required" if new.required else "now optional"
    before, after = set(_enum_values(old.shape)), set(_enum_values(new.shape))
    for verb, values in (("loses", before - after), ("gains", after - before)):
        if values:
            yield f"{verb} {', '.join(map(code_span, sorted(values)))}"


def _enum_values(shape: Shape) -> Iterator[str]:
    for variant in variants(shape):
        match variant:
            case Choice():
                yield from map(str, variant.values)
            case Array(item=inner) | Map(value=inner):
                yield from _enum_values(inner)
