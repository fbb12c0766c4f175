"""Prices many requests with few estimate calls, and stays inside Sume's rate limit."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import httpx

from ..errors import BadRequestError
from ..paid.prepare import Intent
from ..paid.pricing import Price, find_price
from ..runtime.call import Call
from ..runtime.encoding import canonical, plain
from ..session import Session
from ..transport.flow import Flow, Sleep
from ..transport.poll_allowance import read_rate_limit

#: Sume's lowest known limit is 120 writes a minute, and an estimate is a write.
DEFAULT_LIMIT, WINDOW_SECONDS = 120, 60.0
#: The part of the limit that quotes leave unused, for the application's paid calls.
RESERVE = 0.1


class Pacer:
    """Follows the `ratelimit-*` headers of the last reply, or the default limit if it had none."""

    def __init__(self) -> None:
        self._sent_at: deque[float] = deque(maxlen=int(DEFAULT_LIMIT * (1 - RESERVE)))
        #: How many estimates the headers allow in a whole window, and how many until it ends.
        self._allowance: float | None = None
        self._remaining = self._resets_at = 0.0

    def fetch(self, session: Session, call: Call) -> Flow[Any]:
        """Wait for room and send. `Api.fetch` retries a 429 after its `Retry-After`."""
        while (pause := self._pause()) > 0:  # other quotes may take the room meanwhile
            yield Sleep(pause)
        self._sent_at.append(time.monotonic())
        self._remaining -= 1  # an error reply uses the limit too, and its headers are not seen
        return (yield from session.api.fetch(call, self._read_reply))

    def _pause(self) -> float:
        now = time.monotonic()
        if self._allowance is None:
            is_full = len(self._sent_at) == self._sent_at.maxlen
            return self._sent_at[0] + WINDOW_SECONDS - now if is_full else 0
        if now >= self._resets_at:
            self._remaining, self._resets_at = self._allowance, now + WINDOW_SECONDS
        return self._resets_at - now if self._remaining < 1 else 0

    def _read_reply(self, response: httpx.Response) -> Any:
        limit, remaining, reset = read_rate_limit(response.headers)
        if limit is None or remaining is None or reset is None:
            self._allowance = None
        else:
            reserve = int(limit * RESERVE)
            self._allowance, self._remaining = max(limit - reserve, 1), remaining - reserve
            self._resets_at = time.monotonic() + min(reset, WINDOW_SECONDS)
        return response.json()


#: One for each client. The key is its ledger, which its `with_options` views share.
_pacers: WeakKeyDictionary[object, Pacer] = WeakKeyDictionary()


def find_prices(session: Session, intents: Sequence[Intent]) -> Flow[list[Price | BadRequestError]]:
    """
    Give the price of each intent, or the error if Sume cannot read its media.

    Requests that differ only in their prompt form a group. If the shortest and the longest prompt
    have the same price, the prompt does not affect it, and the rest of the group is not asked.
    """
    fetch = partial(_pacers.setdefault(session.ledger, Pacer()).fetch, session)
    answers: dict[object, Price | BadRequestError] = {}

    def ask(intent: Intent) -> Flow[Price | BadRequestError]:
        if _request(intent) not in answers:
            try:
                answers[_request(intent)] = yield from find_price(session, intent, fetch=fetch)
            except BadRequestError as error:
                answers[_request(intent)] = error
        return answers[_request(intent)]

    groups: defaultdict[object, list[Intent]] = defaultdict(list)
    for intent in intents:
        groups[_without_prompt(intent)].append(intent)
    for group in groups.values():
        group.sort(key=lambda intent: len(intent.request.content))
        shortest, longest = (yield from ask(group[0])), (yield from ask(group[-1]))
        for intent in group:
            if _estimate_of(shortest) == _estimate_of(longest):
                answers[_request(intent)] = shortest
            else:
                yield from ask(intent)
    return [_at_own_cap(answers[_request(intent)], intent) for intent in intents]


def _request(intent: Intent) -> object:
    return intent.request.path, intent.request.content


def _without_prompt(intent: Intent) -> object:
    if not (intent.request.is_json and isinstance(intent.body, Mapping)):
        return _request(intent)
    fields = plain(intent.body)
    return intent.request.path, canonical(fields | {"prompt": "prompt" in fields})


def _estimate_of(answer: Price | BadRequestError) -> object:
    if isinstance(answer, BadRequestError):
        return answer.code
    return answer.micros if answer.basis == "estimate" else answer.basis


def _at_own_cap(answer: Price | BadRequestError, intent: Intent) -> Price | BadRequestError:
    """A price that is not an estimate is the cap, and entries can have different caps."""
    if isinstance(answer, Price) and answer.basis != "estimate":
        return answer._replace(micros=intent.cap_micros)
    return answer
