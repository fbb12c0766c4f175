"""The normal form of an operation, and the rules that say whether it is paid and has pages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from codegen.document import route_key
from codegen.overlay import Pages, Rule
from codegen.shapes import ANY, NULL, Array, Shape, fields_of, union, variants

#: `body` is one field of the body, and `content` is the whole of it.
Location: TypeAlias = Literal["path", "body", "content", "query", "header", "cookie"]
#: How a value is written: by default, as JSON, one parameter per field, or with a separator.
Style: TypeAlias = Literal["plain", "json", "spread", ",", " ", "|"]


class Note(NamedTuple):
    """A remark for the drift report, such as a place that is typed more loosely than declared."""

    place: str
    reason: str


@dataclass(frozen=True)
class Argument:
    location: Location
    #: Its name in the request.
    name: str
    shape: Shape
    required: bool = False
    description: str = ""
    style: Style = "plain"
    #: A placeholder's number in the path. It stays the same if upstream renames the placeholder.
    position: int | None = None

    @property
    def key(self) -> str:
        return f"{self.location}:{self.name if self.position is None else self.position}"


@dataclass(frozen=True)
class Body:
    media_type: str
    #: It is a JSON object, a multipart body or a form, so `extra_body` can add to it.
    is_object: bool
    required: bool
    has_cap: bool = False


@dataclass(frozen=True)
class Reply:
    kind: Literal["json", "text", "stream", "nothing", "undeclared"]
    shape: Shape = ANY
    media_type: str = ""


@dataclass(frozen=True)
class Payment:
    """Whether a route is paid, and how it may be sent. See `runtime.call.Operation`."""

    paid: bool = False
    cap_in_body: bool = False
    resendable: bool = False
    makes_job: bool = False
    may_be_free: bool = False
    #: Why the route is paid, for the drift report.
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Route:
    method: str
    path: str
    summary: str
    description: str
    deprecated: bool
    arguments: tuple[Argument, ...]
    body: Body | None
    reply: Reply
    #: The body of an error response. It gets a model, although the call raises an exception.
    error: Shape
    pages: Pages | None
    payment: Payment

    @property
    def key(self) -> str:
        return route_key(self.method, self.path)

    @property
    def slots(self) -> dict[str, Shape]:
        """The shape of each argument, of the reply and of the error, by its key in the lock."""
        arguments = {argument.key: argument.shape for argument in self.arguments}
        return {**arguments, "reply": self.reply.shape, "error": self.error}

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


@dataclass(frozen=True)
class Api:
    title: str
    version: str
    #: Whether we reconstructed the document ourselves, instead of getting it from Sume.
    reconstruction: bool
    routes: list[Route]
    notes: list[Note]
    #: Overlay entries that this document has made unnecessary, each with the reason.
    unneeded_entries: list[Note]


_READS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})
_RECEIPT_FIELDS = frozenset({"job", "job_id", "run", "run_id", "status_url"})
_CREATING = frozenset({"jobs", "runs", "generate", "generations", "completions"})
#: These answer with a job that they did not create.
_NOT_CREATING = frozenset({"cancel", "status"})


def infer_payment(
    method: str, path: str, body: Body | None, reply: Reply, statuses: set[str], *, keyed: bool
) -> Payment:
    """Decide from the document whether a route is paid. One sign of payment is enough."""
    makes_job = not {"job", "status_url"}.isdisjoint(_reply_fields(reply.shape))
    if method in _READS:
        return Payment(makes_job=makes_job)
    has_cap = body is not None and body.has_cap
    last = path.rstrip("/").rpartition("/")[2].lower()
    creates = last in _CREATING or "202" in statuses or names_a_job(reply.shape)
    signs = {
        "its body has the cap field": has_cap,
        "it declares Idempotency-Key": keyed,
        "it declares a 402": "402" in statuses,
        "it creates a job or run": method == "POST" and creates and last not in _NOT_CREATING,
    }
    reasons = tuple(sign for sign, seen in signs.items() if seen)
    return Payment(bool(reasons), has_cap, resendable=keyed, makes_job=makes_job, reasons=reasons)


def apply_rule(payment: Payment, method: str, rule: Rule) -> Payment:
    """Apply the overlay's rule. A write is free only if the overlay says so."""
    if rule.paid is False:
        # A free call carries no key, so a declared header no longer makes a resend safe.
        payment = Payment()
    elif rule.paid or rule.makes_job:
        reasons = payment.reasons or ("the overlay says so",)
        payment = replace(payment, paid=True, may_be_free=False, reasons=reasons)
    elif not payment.paid and method not in _READS:
        payment = replace(payment, paid=True, may_be_free=True)
    given = rule.model_dump(include={"resendable", "makes_job"}, exclude_none=True)
    payment = replace(payment, **given)
    return payment if payment.paid else replace(payment, makes_job=False)


def names_a_job(reply: Shape) -> bool:
    return not _RECEIPT_FIELDS.isdisjoint(_reply_fields(reply))


def _reply_fields(reply: Shape) -> set[str]:
    return {*fields_of(reply), *fields_of(at(reply, "data"))}


def find_pages(path: str, arguments: list[Argument], reply: Shape) -> Pages | None:
    """Recognize Sume's paging: a list with a `next_cursor`, passed back as `starting_after`."""
    if not any(argument.key == "query:starting_after" for argument in arguments):
        return None
    levels: list[tuple[str, ...]] = [("data",), ()]
    fields = [(*level, name) for level in levels for name in fields_of(at(reply, *level))]
    cursors = [field for field in fields if field[-1] == "next_cursor"]
    lists = [field for field in fields if _is_list(at(reply, *field))]
    if len(lists) > 1:
        last = path.rpartition("/")[2].replace("-", "_")
        lists = [field for field in lists if field[-1] in (last, "data", "items")]
    if not cursors or len(lists) != 1:
        return None
    return Pages(items=lists[0], cursor=cursors[0], parameter="starting_after")


def page_item(reply: Shape, pages: Pages) -> Shape:
    items = [each.item for each in variants(at(reply, *pages.items)) if isinstance(each, Array)]
    return union(items or [ANY])


def at(shape: Shape, *names: str) -> Shape:
    for name in names:
        field = fields_of(shape).get(name)
        shape = field.shape if field else ANY
    return shape


def _is_list(shape: Shape) -> bool:
    return {type(each) for each in variants(shape) if each != NULL} == {Array}
