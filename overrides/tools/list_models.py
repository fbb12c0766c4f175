"""Helps a chat model to choose a Sume model: the free listing tool, and advice after a refusal."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..client.checks import allowed_range, allowed_values, catalog_problems, join
from ..errors import APIConnectionError, APIError, SpendCapError, SumeError
from ..money import read_micros, to_usd
from ..paid.catalog import Catalog, Row, read_catalog
from ..paid.prepare import Intent
from ..paid.pricing import find_price
from ..runtime.call import dig
from ..runtime.encoding import plain
from ..session import Session
from ..transport.flow import Flow
from .messages import Refusal, ToolReply
from .schema import object_schema
from .validation import Validator

NAME = "sume_list_models"
DESCRIPTION = "List the models that you may use, with their prices and limits. This is free."
SCHEMA = object_schema(
    {"kind": {"type": "string", "description": "Only models of this kind: image, video, ..."}}, []
)

_MAX_CONSTRAINTS_LENGTH = 300
#: How many other models are priced to suggest a cheaper call. Each can need two estimates, and
#: estimates are rate limited.
_MAX_OTHER_MODELS = 2


def list_models(
    session: Session, arguments: Mapping[str, Any], models: Collection[str] | None
) -> Flow[ToolReply]:
    """Give one line for each allowed model, cheapest first. `arguments` fit `SCHEMA`."""
    try:
        rows = _choices((yield from read_catalog(session)), models)
    except (APIError, APIConnectionError):
        return ToolReply("Sume's list of models cannot be read now. Use one from a tool's schema.")
    kind = arguments.get("kind", "").casefold()
    lines = [_describe(row) for row in rows if kind in ("", str(row.get("kind")).casefold())]
    kinds = join(sorted({str(row.get("kind")) for row in rows})) or "none"
    no_model = f"Sume lists no such model that you may use. Kinds it has: {kinds}."
    return ToolReply("\n".join(lines) or no_model)


def describe_price_refusal(
    session: Session, intent: Intent, error: SpendCapError, validator: Validator
) -> Flow[str]:
    """
    Give the estimate that was over the cap, and a change of arguments that fits the cap.

    The text has no other amount in it, so the model cannot read the cap from it.
    """
    refusal = f"Its estimate of ${error.estimate_usd} is over the spend cap."
    with suppress(SumeError):  # the refusal is still useful without a suggestion
        body = plain(intent.body) if isinstance(intent.body, Mapping) else {}
        catalog = yield from read_catalog(session)
        model = body.get("model")
        by_route = next(iter(catalog.for_route(intent.request.operation)), None)
        row = catalog.find(model) if model else by_route
        for change in _cheaper_changes(catalog, row, body, validator) if row else ():
            price = yield from find_price(session, intent._replace(body=body | change))
            if price.basis == "estimate" and price.micros <= intent.cap_micros:
                settings = join(f"{name}={value!r}" for name, value in change.items())
                return f"{refusal} A cheaper choice that is allowed: the same call with {settings}."
    return f"{refusal} No cheaper choice was found. Ask for less output, or tell the user."


def _choices(catalog: Catalog, models: Collection[str] | None) -> list[Row]:
    """Return the rows that a chat model may name as `model`, cheapest first."""
    if models is not None:
        rows = [row for row in catalog.rows if row["id"] in models or row.get("slug") in models]
    else:
        rows = [row for row in catalog.rows if not _has_own_route(row)]
    return sorted(rows, key=lambda row: _cheapest_first(dig(row, "pricing", "from_usd")))


def _has_own_route(row: Row) -> bool:
    """Whether the row is the price of a route with no `model` field, such as a remix."""
    routes = dig(row, "capabilities", "routes")
    return bool(routes) and "-router/" not in str(routes)


def _cheapest_first(usd: object) -> float:
    micros = read_micros(usd)
    return float("inf") if micros is None else micros


def _describe(row: Row) -> str:
    amounts = (read_micros(dig(row, "pricing", end)) for end in ("from_usd", "to_usd"))
    price = " to ".join(dict.fromkeys(f"${to_usd(each)}" for each in amounts if each is not None))
    seconds = " to ".join(str(end) for end in allowed_range(row, "duration") if end is not None)
    constraints = row.get("constraints")
    limits = "; ".join(map(str, constraints)) if isinstance(constraints, list) else ""
    facts = {
        "price": price and f"{price} per {dig(row, 'pricing', 'unit') or 'call'}",
        "duration in seconds": join(allowed_values(row, "duration")) or seconds,
        "resolutions": join(allowed_values(row, "resolution")),
        "qualities": join(allowed_values(row, "quality")),
        "constraints": textwrap.shorten(limits, _MAX_CONSTRAINTS_LENGTH, placeholder=" …"),
    }
    parts = (f"{name}: {fact}" for name, fact in facts.items() if fact)
    return " | ".join([f"{row['id']} ({row.get('kind')})", *parts])


def _cheaper_changes(
    catalog: Catalog, current: Row, body: dict[str, Any], validator: Validator
) -> Iterator[dict[str, Any]]:
    """Yield changes that the tool and the catalog allow. Another model comes before less output."""

    def is_allowed(row: Row, change: dict[str, Any]) -> bool:
        arguments = {name: value for name, value in body.items() if name in validator.fields}
        try:
            validator.read(arguments | change)
        except Refusal:
            return False
        return bool(change) and not catalog_problems(row, body | change)

    field = "slug" if body.get("model") == current.get("slug") else "id"
    others = [
        (row, {"model": row.get(field)})
        for row in _choices(catalog, validator.fields.get("model", {}).get("enum"))
        if row is not current and row.get("kind") == current.get("kind")
    ]
    reduced = [
        (row, change | _cheapest_settings(row, body, validator.fields))
        for row, change in [(current, {}), *others]
    ]
    swaps = [change for row, change in others if is_allowed(row, change)][:_MAX_OTHER_MODELS]
    yield from swaps
    reductions = [each for row, each in reduced if is_allowed(row, each) and each not in swaps]
    yield from reductions[: 1 + _MAX_OTHER_MODELS]


def _cheapest_settings(row: Row, body: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Return the values of `fields` that make a model cheapest, where they differ from `body`."""
    options = dig(row, "pricing", "options")
    tier = min(
        options if isinstance(options, list) else [],
        key=lambda option: _cheapest_first(dig(option, "usd")),
        default=None,
    )
    fewest_images = allowed_range(row, "num_images")[0] or 1
    settings = {
        "resolution": dig(tier, "resolution"),
        "quality": dig(tier, "quality"),
        "generate_audio": dig(tier, "audio"),
        "duration": allowed_range(row, "duration")[0],
        "num_images": fewest_images if "num_images" in body else None,
    }
    return {
        name: value
        for name, value in settings.items()
        if name in fields and value is not None and value != body.get(name)
    }
