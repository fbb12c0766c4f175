"""An async client behind a blocking face, so that one test body tries both clients."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator

from sume_client import AsyncLedger, AsyncReceipt, AsyncSume


class Loop:
    """An event loop on a thread of its own."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, awaitable):
        async def wait():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()


class Awaited:
    def __init__(self, target, loop):
        self._target = target
        self._loop = loop

    def __getattr__(self, name):
        return self._face(getattr(self._target, name))

    def __repr__(self):
        return repr(self._target)

    def __call__(self, *args, **kwargs):
        args = [arg._target if isinstance(arg, Awaited) else arg for arg in args]
        result = self._target(*args, **kwargs)
        return self._face(self._loop.run(result) if inspect.isawaitable(result) else result)

    def _face(self, value):
        if isinstance(value, AsyncIterator):
            return iter(lambda: self._loop.run(anext(value, None)), None)
        is_resource = hasattr(value, "_client")
        if (
            is_resource
            or callable(value)
            or isinstance(value, AsyncReceipt | AsyncLedger | AsyncSume)
        ):
            return Awaited(value, self._loop)
        return value
