"""What a paid call returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..runtime.lazy import LazyModule
from ..runtime.public import public
from ..session import Session
from .handle import JobHandle

if TYPE_CHECKING:
    from . import polling
    from .result import Progress, Result
else:  # a program that only submits starts faster without them
    polling = LazyModule(f"{__package__}.polling")


class _ReceiptWithClient(JobHandle):
    def __init__(
        self, session: Session | None = None, handle: JobHandle | None = None, **fields: Any
    ) -> None:
        # LangGraph restores a receipt from a checkpoint by passing only its fields.
        super().__init__(**(vars(handle) if handle else fields))
        self._session_or_none = session

    @property
    def _session(self) -> Session:
        if self._session_or_none is None:
            raise InputError(
                "This receipt was restored from a checkpoint, which cannot hold a client. "
                "Use sume.resume(receipt) to get one that can wait and cancel."
            )
        return self._session_or_none

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError(
            "A receipt holds its client, so it cannot be pickled or copied. Keep "
            "receipt.to_dict(), and pass that to resume()."
        )


@public()
class Receipt(_ReceiptWithClient):
    """A job or run that has been paid for."""

    def wait(
        self,
        timeout: float | None = 1800,
        *,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> Result:
        """
        Poll until it ends, and retry after temporary errors.

        Raises `JobFailedError` if it failed or was cancelled, and `WaitTimeoutError` after
        `timeout` seconds. The job then goes on and is still billed. With `AsyncSume`,
        `on_progress` may be async.
        """
        return self._session.runner.run(polling.wait(self._session, self, timeout, on_progress))

    def poll(self) -> Result | None:
        """
        Look once: return the result, or `None` while it runs.

        Raises `JobFailedError` if it failed or was cancelled. Like `wait`, it records the cost.
        """
        return self._session.runner.run(polling.JobPoller(self._session, self, None).look())

    def cancel(self) -> bool:
        """Return whether it is cancelled. A run, or a job that has started, cannot be."""
        return self._session.runner.run(polling.cancel(self._session, self))


@public()
class AsyncReceipt(_ReceiptWithClient):
    """A job or run that has been paid for."""

    async def wait(
        self,
        timeout: float | None = 1800,
        *,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> Result:
        """
        Poll until it ends, and retry after temporary errors.

        Raises `JobFailedError` if it failed or was cancelled, and `WaitTimeoutError` after
        `timeout` seconds. The job then goes on and is still billed. With `AsyncSume`,
        `on_progress` may be async.
        """
        return await self._session.async_runner.run(
            polling.wait(self._session, self, timeout, on_progress)
        )

    async def poll(self) -> Result | None:
        """
        Look once: return the result, or `None` while it runs.

        Raises `JobFailedError` if it failed or was cancelled. Like `wait`, it records the cost.
        """
        poller = polling.JobPoller(self._session, self, None)
        return await self._session.async_runner.run(poller.look())

    async def cancel(self) -> bool:
        """Return whether it is cancelled. A run, or a job that has started, cannot be."""
        return await self._session.async_runner.run(polling.cancel(self._session, self))
