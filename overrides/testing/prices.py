"""The fake's price list. It sets the charge, the estimate and the catalog, so they agree."""

from __future__ import annotations

from decimal import ROUND_CEILING, Decimal

from .bodies import output_count
from .catalog import LISTINGS, REMIX_LITE_ID, REMIX_MODES, Listing
from .messages import JSON
from .refusals import HttpError
from .settings import Money, Settings, dollars

REMIX_MODEL = "sume-remix"
"""The model that remix jobs report. Its price is the default for the three remix routes."""
UNLISTED_USD = Decimal(1)
"""What a model costs if its price is `None`."""

# Dollars for each output. These figures are invented.
_PRICES = {
    "gpt-image-2": "0.05",
    "nano-banana-pro": "0.10",
    "flux-2-pro": "0.03",
    "seedance-2.5": "1.00",
    "kling-4": "0.80",
    "veo-3.1": "2.00",
    "wan-3.0": "0.50",
    "sume/auto": "1.00",
    REMIX_MODEL: "0.99",
    REMIX_LITE_ID: "0.49",
}


def cents(usd: Decimal) -> int:
    return int((usd * 100).to_integral_value(ROUND_CEILING))


def rounded_up(usd: Decimal) -> Decimal:
    return Decimal(cents(usd)).scaleb(-2)


def micros(usd: Decimal) -> int:
    return int((usd * 1_000_000).to_integral_value(ROUND_CEILING))


class PriceList:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._defaults: dict[str, Money] = dict(_PRICES)
        self._listings = dict(LISTINGS)

    def add_row(self, model: str, usd: Money, listing: Listing) -> None:
        self._defaults[model], self._listings[model] = usd, listing

    def listed_price(self, model: str) -> Decimal | None:
        """The price of one output, or `None` if the catalog does not list the model."""
        price = self._by_model().get(model)
        return None if price is None else dollars(price)

    def model_id(self, id_or_slug: str) -> str:
        slugs = {self._listing(model).slug(model): model for model in self._by_model()}
        return slugs.get(id_or_slug, id_or_slug)

    def total(self, model: str, body: JSON) -> Decimal:
        """What a submit costs, before it is rounded."""
        usd, priced_seconds = self._for_outputs(model, body), self._priced_seconds(model, body)
        if priced_seconds and body["duration"] > priced_seconds:
            return usd * dollars(body["duration"]) / priced_seconds
        return usd

    def _priced_seconds(self, model: str, body: JSON) -> int | None:
        seconds = body.get("duration")
        if type(seconds) is not int:
            return None
        listed = self._listing(model).capabilities.get("duration_seconds")
        if listed and self._settings.estimate_clamps_duration:
            return int(min(max(seconds, listed["min"]), listed["max"]))
        return seconds

    def _for_outputs(self, model: str, body: JSON) -> Decimal:
        if model not in self._by_model():
            raise _model_not_found(model)
        price = self.listed_price(model)
        return (UNLISTED_USD if price is None else price) * output_count(body)

    def estimate(self, model: str, body: JSON) -> JSON:
        if self.listed_price(model) is None:
            raise _model_not_found(model)
        usd = self._for_outputs(model, body)
        billing: JSON = {"unit": "output", "quantity": output_count(body)}
        if (seconds := self._priced_seconds(model, body)) is not None:
            billing["duration_seconds"] = seconds
        if isinstance(body.get("resolution"), str):
            billing["resolution"] = body["resolution"]
        return {"model": model, "currency": "USD", **_amount(usd), "billing": billing}

    def catalog(self) -> JSON:
        rows = [
            self._listing(model).row(model, _amount(dollars(price)))
            for model, price in self._by_model().items()
            if price is not None
        ]
        return {"currency": "USD", "models": rows}

    def _by_model(self) -> dict[str, Money | None]:
        prices = {**self._defaults, **self._settings.prices}
        for mode in REMIX_MODES:
            prices.setdefault(f"{REMIX_MODEL}-{mode}", prices[REMIX_MODEL])
        return prices

    def _listing(self, model: str) -> Listing:
        return self._listings.get(model) or Listing()


def _model_not_found(model: str) -> HttpError:
    return HttpError("model_not_found", f"The fake has no price for {model!r}. Add it to `prices`.")


def _amount(usd: Decimal) -> JSON:
    text = f"{usd:.4f}" if micros(usd) % 100 == 0 else f"{usd:.6f}"
    return {"usd": text, "usd_micros": micros(usd), "route": "fake"}
