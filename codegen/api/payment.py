"""Decides which routes are paid, and which lists have pages."""

from __future__ import annotations

from dataclasses import replace

from codegen.api.routes import Argument, Body, Payment, Reply, Route
from codegen.api.shapes import ANY, NULL, Array, Shape, fields_of, union, variants
from codegen.spec.overlay import Pages, Rule

_READS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})
_RECEIPT_FIELDS = frozenset({"job", "job_id", "run", "run_id", "status_url"})
_CREATING = frozenset({"jobs", "runs", "generate", "generations", "completions"})
#: These answer with a job that they did not create.
_NOT_CREATING = frozenset({"cancel", "status"})


def infer(
    method: str, path: str, body: Body | None, reply: Reply, statuses: set[str], *, keyed: bool
) -> Payment:
    """
    Decide from the document whether a route is paid.

    One sign of payment is enough. A paid route that we took for free would get no cap and no key.
    """
    if method in _READS:
        return Payment()
    has_cap = body is not None and body.has_cap
    last = path.rstrip("/").rpartition("/")[2].lower()
    creates = last in _CREATING or "202" in statuses or names_a_job(reply.shape)
    signs = {
        "its body has the cap field": has_cap,
        "it declares Idempotency-Key": keyed,
        "it declares a 402": "402" in statuses,
        "it creates a job or run": method == "POST" and creates and last not in _NOT_CREATING,
    }
    return Payment(tuple(sign for sign, seen in signs.items() if seen), has_cap, resendable=keyed)


def ignore_common_signs(route: Route, common_signs: set[str]) -> Route:
    """
    Treat an edit or a deletion as free if known free writes have all its signs of payment too.

    A repeated paid call is answered from the ledger. If an edit were paid, changing a value back to
    an earlier one would send nothing.
    """
    is_free = route.method != "POST" and common_signs.issuperset(route.payment.reasons)
    return replace(route, payment=Payment()) if is_free else route


def apply_rule(payment: Payment, rule: Rule, reply: Reply) -> Payment:
    if rule.paid is False:
        # A free call carries no key, so a declared header no longer makes a resend safe.
        payment = Payment()
    elif rule.paid and not payment.paid:
        payment = replace(payment, reasons=("the overlay says so",))
    declared = not {"job", "status_url"}.isdisjoint(_reply_fields(reply.shape))
    makes_job = declared if rule.makes_job is None else rule.makes_job
    payment = replace(payment, makes_job=payment.paid and makes_job)
    return payment if rule.resendable is None else replace(payment, resendable=rule.resendable)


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
