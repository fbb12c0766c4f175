"""The API that a document describes, and the rules that say what is paid and what has pages."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from codegen import layout
from codegen.document import CAP_FIELD, Json, route_key
from codegen.layout import Value
from codegen.overlay import Pages, Rule
from codegen.shapes import ANY, Models, kinds, renamed, union, variants


class Note(NamedTuple):
    """A remark for the drift report, such as a place that is typed more loosely than declared."""

    place: str
    reason: str


@dataclass
class Route:
    method: str
    #: As upstream spells it.
    path: str
    #: Its operation in the normalized document.
    operation: Json
    #: What upstream says that makes it look paid.
    signs: list[str]

    @property
    def key(self) -> str:
        return route_key(self.method, self.path)

    @property
    def metadata(self) -> Json:
        return layout.extension(self.operation)

    @property
    def arguments(self) -> dict[str, Value]:
        """By their keys in the lock. A placeholder goes by its number: upstream may rename it."""
        return {
            f"{each.location}:{number if each.location == 'path' else each.wire_name}": each
            for number, each in enumerate(layout.arguments(self.operation))
        }

    @property
    def slots(self) -> dict[str, Value]:
        """The arguments, the reply and the error. An error gets a model, although it is raised."""
        responses = zip(("reply", "error"), self.operation["responses"].values(), strict=True)
        return self.arguments | {name: Value(name, name, False, each) for name, each in responses}

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


@dataclass
class Api:
    title: str
    version: str
    #: Whether we reconstructed the document ourselves, instead of getting it from Sume.
    reconstruction: bool
    routes: list[Route] = field(default_factory=list)
    models: Models = field(default_factory=Models)
    notes: list[Note] = field(default_factory=list)
    #: Overlay entries that this document has made unnecessary, each with the reason.
    unneeded_entries: list[Note] = field(default_factory=list)

    def rename_models(self, names: Mapping[str, str]) -> None:
        self.models = self.models.renamed(names)
        for route in self.routes:
            route.operation = renamed(route.operation, names)


_READS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})
_RECEIPT_FIELDS = frozenset({"job", "job_id", "run", "run_id", "status_url"})
_CREATING = frozenset({"jobs", "runs", "generate", "generations", "completions"})
#: These answer with a job that they did not create.
_NOT_CREATING = frozenset({"cancel", "status"})


def infer_payment(route: Route, models: Models, statuses: Collection[str], *, keyed: bool) -> None:
    """Decide from the document whether a route is paid. One sign of payment is enough."""
    makes_job = not {"job", "status_url"}.isdisjoint(_reply_fields(route, models))
    route.metadata["makes_job"] = makes_job
    if route.method in _READS:
        return
    has_cap = f"body:{CAP_FIELD}" in route.arguments
    last = route.path.rstrip("/").rpartition("/")[2].lower()
    creates = last in _CREATING or "202" in statuses or names_a_job(route, models)
    signs = {
        "its body has the cap field": has_cap,
        "it declares Idempotency-Key": keyed,
        "it declares a 402": "402" in statuses,
        "it creates a job or run": route.method == "POST" and creates and last not in _NOT_CREATING,
    }
    route.signs = [sign for sign, seen in signs.items() if seen]
    route.metadata.update(paid=bool(route.signs), cap_in_body=has_cap, resendable=keyed)


def apply_rule(metadata: Json, method: str, rule: Rule) -> Json:
    """Return the metadata under the overlay's rule. A write is free only if the overlay says so."""
    if rule.paid is False:
        # A free call carries no key, so a declared header no longer makes a resend safe.
        metadata = metadata | dict.fromkeys(layout.FLAGS, False)
    elif rule.paid or rule.makes_job:
        metadata = metadata | {"paid": True, "may_be_free": False}
    elif not metadata["paid"] and method not in _READS:
        metadata = metadata | {"paid": True, "may_be_free": True}
    metadata = metadata | rule.model_dump(include={"resendable", "makes_job"}, exclude_none=True)
    # Each page of a paid route would be another purchase.
    return metadata | ({"pages": None} if metadata["paid"] else {"makes_job": False})


def names_a_job(route: Route, models: Models) -> bool:
    return not _RECEIPT_FIELDS.isdisjoint(_reply_fields(route, models))


def _reply_fields(route: Route, models: Models) -> set[str]:
    reply = layout.reply_of(route.operation)[1]
    return {*models.fields(reply), *models.fields(models.at(reply, "data"))}


def paging(route: Route, models: Models, rule: Rule) -> Json | None:
    """Return the `pages` of a route's metadata, with the shape of one item."""
    reply = layout.reply_of(route.operation)[1]
    if not (pages := rule.pages or _find_pages(route, reply, models)):
        return None
    items = [each["items"] for each in variants(models.at(reply, *pages.items)) if "items" in each]
    return {**pages.model_dump(mode="json"), "item": union(items or [ANY])}


def _find_pages(route: Route, reply: Json, models: Models) -> Pages | None:
    """Recognize Sume's paging: a list with a `next_cursor`, passed back as `starting_after`."""
    if "query:starting_after" not in route.arguments:
        return None
    levels: list[tuple[str, ...]] = [("data",), ()]
    fields = [(*at, name) for at in levels for name in models.fields(models.at(reply, *at))]
    cursors = [field for field in fields if field[-1] == "next_cursor"]
    lists = [field for field in fields if kinds(models.at(reply, *field)) - {"null"} == {"array"}]
    if len(lists) > 1:
        last = route.path.rpartition("/")[2].replace("-", "_")
        lists = [field for field in lists if field[-1] in (last, "data", "items")]
    if not cursors or len(lists) != 1:
        return None
    return Pages(items=lists[0], cursor=cursors[0], parameter="starting_after")
