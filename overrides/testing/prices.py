"""The fake's own price list. The model ids are Sume's; the figures are not."""

from __future__ import annotations

from decimal import ROUND_CEILING, Decimal

from .bodies import output_count
from .messages import JSON
from .refusals import Refusal
from .settings import Money, Settings, dollars

REMIX_MODEL = "sume-remix"
UNLISTED_USD = Decimal(1)

_IMAGES = {"gpt-image-2": "0.05", "nano-banana-pro": "0.10", "flux-2-pro": "0.03"}
_VIDEOS = {
    "seedance-2.5": "1.00",
    "kling-4": "0.80",
    "veo-3.1": "2.00",
    "wan-3.0": "0.50",
    "sume/auto": "1.00",
}


def cents(usd: Decimal) -> int:
    return int((usd * 100).to_integral_value(ROUND_CEILING))


def micros(usd: Decimal) -> int:
    return int((usd * 1_000_000).to_integral_value(ROUND_CEILING))


class PriceList:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def _by_model(self) -> dict[str, Money | None]:
        return {**_IMAGES, **_VIDEOS, REMIX_MODEL: "0.99", **self._settings.prices}

    def listed(self, model: str) -> Decimal | None:
        price = self._by_model().get(model)
        return None if price is None else dollars(price)

    def of(self, model: str, body: JSON) -> Decimal:
        if model not in self._by_model():
            raise _no_such(model)
        price = self.listed(model)
        return (UNLISTED_USD if price is None else price) * output_count(body)

    def estimate(self, model: str, body: JSON) -> JSON:
        if self.listed(model) is None:
            raise _no_such(model)
        usd = self.of(model, body)
        billing: JSON = {"unit": "output", "quantity": output_count(body)}
        if type(body.get("duration")) is int:
            billing["duration_seconds"] = body["duration"]
        if isinstance(body.get("resolution"), str):
            billing["resolution"] = body["resolution"]
        return {"model": model, "currency": "USD", **_amount(usd), "billing": billing}

    def catalog(self) -> JSON:
        rows = [
            _row(model, dollars(price))
            for model, price in self._by_model().items()
            if price is not None
        ]
        return {"currency": "USD", "models": rows}


def _no_such(model: str) -> Refusal:
    return Refusal("model_not_found", f"The fake lists no model {model!r}. See its `prices`.")


def _amount(usd: Decimal) -> JSON:
    text = f"{usd:.4f}" if micros(usd) % 100 == 0 else f"{usd:.6f}"
    return {"usd": text, "usd_micros": micros(usd), "route": "fake"}


def _row(model: str, usd: Decimal) -> JSON:
    amount = _amount(usd)
    return {
        "id": model,
        "slug": f"fake/{model}",
        "name": model,
        "kind": "image" if model in _IMAGES else "video",
        "pricing": {
            "currency": "USD",
            "unit": "output",
            "from_usd": amount["usd"],
            "from_usd_micros": amount["usd_micros"],
            "to_usd": amount["usd"],
            "qualifier": "from",
            "options": [{"label": "per output", **amount}],
        },
        "company": {"slug": "fake", "name": "FakeSume"},
        "description": "A simulated model.",
        "modes": [],
        "capabilities": {},
        "constraints": [],
    }
