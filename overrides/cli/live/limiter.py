"""Enforces `--max-usd` in the transport, so that the limit depends on no tested assumption."""

from __future__ import annotations

import httpx

from ...errors import SpendCapError
from ...money import to_usd

_CENT = 10_000


class SpendLimiter(httpx.BaseTransport):
    """Counts every submit as bought, whatever the answer, at the highest price seen so far."""

    def __init__(self, limit_micros: int) -> None:
        self.limit_micros = limit_micros
        self.price_micros = 0
        self.submits = 0
        self._client = httpx.Client()

    def note_price(self, micros: int) -> None:
        self.price_micros = max(self.price_micros, round_up_to_cent(micros))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if "idempotency-key" in request.headers:  # Only paid calls have this header.
            if (self.submits + 1) * self.price_micros > self.limit_micros:
                raise SpendCapError(
                    f"Another submit at ${to_usd(self.price_micros)} could exceed --max-usd, so it "
                    "was not sent."
                )
            self.submits += 1
        return self._client.send(request, stream=True)

    def close(self) -> None:
        self._client.close()


def round_up_to_cent(micros: int) -> int:
    """Round up, as Sume's bills do."""
    return -(-micros // _CENT) * _CENT
