"""`FakeSume`, the object through which a test controls and inspects the fake."""

from __future__ import annotations

import secrets
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from ..runtime.public import public
from .api import Api
from .catalog import AnyBody, CappedBody, Model, Output, PaidRoute
from .jobs import Caller, Charge, Stage, Status, Workspace
from .media import Upload
from .messages import HttpError, Request
from .settings import Money, Settings, dollars, rounded_up
from .transport import FakeTransport, serve
from .webhooks import WebhookSender, event_body

if TYPE_CHECKING:
    from sume_client import AsyncSume, Sume

_WORKSPACE = "default"


@public("sume_client.testing")
@dataclass(kw_only=True, eq=False, repr=False)
class FakeSume(Settings):
    """
    A simulated Sume that keeps state and counts charges. It is safe to share between threads.

        fake = FakeSume()
        sume = fake.client()
        sume.agent.completions.create(instruction="A teaser", generation_spend_cap_usd=2)
        assert len(fake.charges) == 1

    Its prices and its replies about runs are invented. They say nothing about the real service.
    """

    def __post_init__(self) -> None:
        # Each fake has its own host name, so two fakes can share a ledger. `.test` is not in DNS.
        domain = f"fake-{secrets.token_hex(6)}.test"
        self._api = Api(self)
        self.base_url = f"https://api.{domain}"
        self.api_key = self.add_key()
        self.faults = self._api.faults
        self.webhooks = WebhookSender(self._api, self)
        self.transport = FakeTransport(self._api, f"https://media.{domain}")

    # Connecting

    def client(self, **options: Any) -> Sume:
        """A client of this fake with a ledger in memory. `options` go to `Sume`."""
        from sume_client import Sume

        return Sume(**self._client_options(options))

    def async_client(self, **options: Any) -> AsyncSume:
        """A client of this fake with a ledger in memory. `options` go to `AsyncSume`."""
        from sume_client import AsyncSume

        return AsyncSume(**self._client_options(options))

    def _client_options(self, options: dict[str, Any]) -> dict[str, Any]:
        ours = {"api_key": self.api_key, "base_url": self.base_url, "transport": self.transport}
        return {**ours, "ledger": "memory://", **options}

    def serve(self) -> AbstractContextManager[str]:
        """Listen on loopback inside a `with` block. The block receives the base URL."""
        return serve(self._api)

    # What happened

    @property
    def charges(self) -> list[Charge]:
        """One entry for each purchase, oldest first."""
        with self._api.locked():
            return self._api.charges

    @property
    def requests(self) -> list[Request]:
        """Every request that arrived, at any host, oldest first."""
        return self._api.requests

    @property
    def submits(self) -> list[Request]:
        """The requests to paid routes, whether they succeeded or not."""
        return [request for request in self.requests if request.kind == "submit"]

    @property
    def rate_limited(self) -> list[Request]:
        """The requests that got a 429 because of `read_limit` or `write_limit`."""
        return self._api.rate_limited

    @property
    def uploads(self) -> list[Upload]:
        """The uploads that were completed."""
        return self._api.media.uploads

    def status(self, job_id: str) -> Status:
        """The status of a job or run. This does not count as a poll."""
        with self._api.locked():
            return self._api.jobs.by_id[job_id].status

    def webhook_body(self, job_id: str) -> bytes:
        """The event that Sume would post for a job that has ended. See `sign_webhook`."""
        with self._api.locked():
            return event_body(self._api.jobs.by_id[job_id])

    # Keys and money

    def add_key(self, workspace: str = _WORKSPACE, *, dashboard: bool = False) -> str:
        """A new API key for `workspace`, which is created if it is new."""
        api_key = f"sume_live_fake{secrets.token_hex(12)}"
        new = Workspace(workspace, dollars(self.opening_balance_usd))
        with self._api.locked():
            owner = self._api.jobs.workspaces.setdefault(workspace, new)
            self._api.callers[api_key] = Caller(api_key, owner, dashboard)
        return api_key

    def revoke_key(self, api_key: str) -> None:
        """Answer every later request that uses `api_key` with a 401."""
        with self._api.locked():
            del self._api.callers[api_key]

    def balance(self, workspace: str = _WORKSPACE) -> Decimal:
        """The dollars left to spend. Money reserved for unfinished jobs is already subtracted."""
        with self._api.locked():
            return self._api.jobs.workspaces[workspace].balance

    def top_up(self, usd: Money, workspace: str = _WORKSPACE) -> None:
        """Add `usd` to the workspace's balance."""
        with self._api.locked():
            self._api.jobs.workspaces[workspace].balance += dollars(usd)

    def limit_spend(
        self, usd: Money | None, *, resets_in: float = 3600, api_key: str | None = None
    ) -> None:
        """Let a key spend `usd` every `resets_in` seconds from now. `None` removes the limit."""
        with self._api.locked():
            caller = self._api.callers[api_key or self.api_key]
            caller.limit_usd, caller.spent = None if usd is None else dollars(usd), Decimal(0)
            caller.period, caller.resets_at = resets_in, self._api.jobs.now() + resets_in

    # Jobs

    def hold(self, at: Stage = "processing") -> None:
        """Stop new jobs and runs at the stage `at`, until `release` is called."""
        with self._api.locked():
            self._api.jobs.hold_at = at

    def release(self, job_id: str | None = None) -> None:
        """Let one held job continue. With no `job_id`, release all and stop holding new jobs."""
        with self._api.locked():
            self._api.jobs.release(job_id)

    def fail_next_job(self, reason: str = "content_policy_rejected", *, times: int = 1) -> None:
        """The next job or run is accepted, then fails with this `public_reason` and is refunded."""
        failure = HttpError(reason, f"Simulated {reason}.", status=400, retryable=False)
        with self._api.locked():
            self._api.jobs.next_failures.extend([("failed", failure)] * times)

    def expire_next_job(self, *, times: int = 1) -> None:
        """The next job or run is accepted, then ends as `expired` with no error and is refunded."""
        with self._api.locked():
            self._api.jobs.next_failures.extend([("expired", None)] * times)

    def forget_job(self, job_id: str) -> None:
        """Make a job or run a 404 for ever, and unlist it. Its charge and its key stay."""
        with self._api.locked():
            self._api.jobs.by_id[job_id].forgotten = True

    def bill_next_job(self, usd: Money, *, times: int = 1) -> None:
        """Make the final cost of the next job or run `usd`, whatever was reserved for it."""
        with self._api.locked():
            self._api.jobs.next_costs.extend([rounded_up(dollars(usd))] * times)

    def add_route(
        self,
        path: str,
        *,
        usd: Money = 1,
        output: Output = "file",
        takes_cap: bool = False,
        honours_keys: bool = True,
        catalog_id: str | None = None,
    ) -> None:
        """
        Add a paid route at `POST path` that accepts any field.

        With `takes_cap` it requires `generation_spend_cap_usd`; without, it refuses that field.
        With `catalog_id` the catalog has a row for the route, and the estimate can price it.
        """
        shape = CappedBody if takes_cap else AnyBody
        route = PaidRoute(shape, output, dollars(usd), catalog_id, honours_keys=honours_keys)
        with self._api.locked():
            self._api.catalog.routes[path] = route
            if catalog_id is not None:
                row = Model(usd, output, capabilities={"routes": [f"POST {path}"]})
                self._api.catalog.models[catalog_id] = row

    # Time

    def advance(self, seconds: float) -> None:
        """Move the fake's clock forward. Jobs end, and keys, limits and upload URLs expire."""
        with self._api.locked():
            self._api.jobs.clock_offset += seconds

    def forget_keys(self) -> None:
        """Forget every `Idempotency-Key`, so that a resend buys again. The jobs stay listed."""
        with self._api.locked():
            self._api.keys.clear()

    def expire_uploads(self) -> None:
        """From now on, a submit that names any upload so far gets `media_unreadable`."""
        with self._api.locked():
            for upload in self.uploads:
                upload.expired = True
