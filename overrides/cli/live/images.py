"""Reads from the catalog which images can be bought, and at what price."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...money import read_micros
from ...runtime.call import dig
from ...transport.failures import as_text


class PricedImage(NamedTuple):
    """One model at its cheapest tier."""

    model: str
    #: The request fields that select that tier. Without them, Sume uses the most expensive tier.
    tier: dict[str, str]
    #: The tier's price: first from the catalog, later from the estimate.
    micros: int
    #: What it costs if Sume ignores the tier.
    highest_micros: int

    @property
    def fields(self) -> dict[str, str]:
        return {"prompt": "A red circle", **self.tier}


def read_images(catalog: Any) -> list[PricedImage]:
    """Return the models that need only a prompt to make an image, cheapest first."""
    images = (image for row in _list(dig(catalog, "data", "models")) for image in _read_row(row))
    return sorted(images, key=lambda image: image.micros)


def _read_row(row: Any) -> Iterator[PricedImage]:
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
        yield PricedImage(model, tier, micros, max(top, *(price for price, _ in priced)))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
