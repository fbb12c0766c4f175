"""A caller's own transport around the fake's. It can be slow, retry, and be interrupted."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

import httpx


class CtrlC(KeyboardInterrupt):
    pass


class Behaviour(NamedTuple):
    """What the transport does with one submit. Times are in seconds."""

    #: The whole process pauses before the first send, as a suspended machine does.
    before_send: float = 0
    #: The pause before each retry of an error.
    retry_pauses: tuple[float, ...] = ()
    #: A wait after Sume has answered.
    after_reply: float = 0


class CallersTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    def __init__(self, fake):
        self._fake = fake
        #: One is used for each submit.
        self.behaviours = deque()

    def handle_request(self, request):
        behaviour = self._behaviour(request)
        time.sleep(behaviour.before_send)
        for pause in *behaviour.retry_pauses, None:
            try:
                response = self._fake.transport.handle_request(request)
                if pause is None or response.status_code < 429:
                    time.sleep(behaviour.after_reply)
                    return response
            except httpx.TransportError:
                if pause is None:
                    raise
            time.sleep(pause)

    async def handle_async_request(self, request):
        behaviour = self._behaviour(request)
        time.sleep(behaviour.before_send)  # It blocks the loop, so no timeout can interrupt it.
        for pause in *behaviour.retry_pauses, None:
            try:
                response = await self._fake.transport.handle_async_request(request)
                if pause is None or response.status_code < 429:
                    await asyncio.sleep(behaviour.after_reply)
                    return response
            except httpx.TransportError:
                if pause is None:
                    raise
            await asyncio.sleep(pause)

    def _behaviour(self, request):
        is_submit = "idempotency-key" in request.headers
        return self.behaviours.popleft() if is_submit and self.behaviours else Behaviour()
