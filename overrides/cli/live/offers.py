"""The images on sale, read from the catalog."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...money import read_micros
from ...runtime.call import dig
from ...transport.failures import as_text


class Offer(NamedTuple):
    """One model at its cheapest tier."""

    model: str
    #: The fields that ask for that tier. Leaving them out buys the dearest.
    tier: dict[str, str]
    #: The catalog's price for the tier, until Sume has estimated it.
    micros: int
    #: What it costs if Sume ignores the tier.
    dearest_micros: int

    @property
    def fields(self) -> dict[str, str]:
        return {"prompt": "A red circle", **self.tier}


def read_offers(catalog: Any) -> list[Offer]:
    """Return the images that a prompt alone buys, cheapest first."""
    offers = (offer for row in _list(dig(catalog, "data", "models")) for offer in _offer(row))
    return sorted(offers, key=lambda offer: offer.micros)


def _offer(row: Any) -> Iterator[Offer]:
    model = as_text(dig(row, "id"))
    from_text = dig(row, "capabilities", "text_to_image") is not False
    priced = [
        (micros, option)
        for option in _list(dig(row, "pricing", "options"))
        if (micros := read_micros(dig(option, "usd")))
    ]
    if model and dig(row, "kind") == "image" and from_text and priced:
        micros, option = min(priced, key=lambda pair: pair[0])
        tier = {
            name: option[name] for name in ("resolution", "quality") if as_text(option.get(name))
        }
        top = read_micros(dig(row, "pricing", "to_usd")) or 0
        yield Offer(model, tier, micros, max(top, *(price for price, _ in priced)))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
