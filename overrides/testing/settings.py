"""The settings of `FakeSume`, and the units that its money is counted in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Decimal
from typing import Literal

Money = Decimal | float | str
RunShape = Literal["flat", "nested", "bare", "job"]
InFlight = Literal["wait", "idempotency_conflict", "idempotency_in_progress", "rate_limited"]


def dollars(amount: Money) -> Decimal:
    # Through `str`, so that 0.1 is ten cents and not the nearest binary fraction.
    return Decimal(str(amount))


def cents(usd: Decimal) -> int:
    return int((usd * 100).to_integral_value(ROUND_CEILING))


def rounded_up(usd: Decimal) -> Decimal:
    return Decimal(cents(usd)).scaleb(-2)


def micros(usd: Decimal) -> int:
    return int((usd * 1_000_000).to_integral_value(ROUND_CEILING))


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """Each field is a keyword argument of `FakeSume`, and an attribute that you can set later."""

    opening_balance_usd: Money = 1_000_000
    """A new workspace's balance. Use `top_up` afterwards."""
    prices: Mapping[str, Money | None] = field(default_factory=dict)
    """
    Dollars for one output, by model. These add to the built-in prices, or replace them.

    A model priced `None` can be bought, but has no estimate and no catalog row.
    """
    run_cost_usd: Money | None = None
    """What an Agent Completion costs, up to its cap. `None` means the whole cap."""

    concurrency_limit: int = 1_000
    queued_jobs_limit: int = 100_000
    job_polls: int = 0
    """How many polls show a started job as unfinished."""
    job_seconds: float = 0
    """The minimum time that a started job takes."""
    capture_polls: int = 0
    """How many polls show a completed job without its final cost."""
    unpolled_seconds: float = 5
    """How long a job waits for its next poll before it moves on without one."""
    poll_after_seconds: float = 0
    retry_after_seconds: float = 0
    job_in_replies: bool = True
    """Whether `/status` and `/result` carry their optional `job`."""
    artifact_bytes: int = 2048

    read_limit: int | None = None
    """How many GET requests each API key may make in one window. `None` means no limit."""
    write_limit: int | None = None
    """The same for all other requests, including estimates."""
    rate_window_seconds: float = 60
    webhook_secret: str | Sequence[str] = "fake-webhook-secret"
    """Signs the webhooks that the fake posts. Several secrets give several signatures."""
    seed: int = 0
    """Seeds the faults that have a `rate`, and the shuffled order of webhooks."""

    # These choose an answer where Sume's behaviour is unknown or uncertain. Defaults are guesses.
    key_lifetime_seconds: float | None = None
    key_scope: Literal["workspace", "api_key", "route"] = "workspace"
    jobs_visible_to: Literal["workspace", "api_key"] = "workspace"
    """Who can read, list and cancel a job or run. Another workspace never can."""
    compare_numbers_by_value: bool = True
    """Whether bodies that differ only in `2` and `2.0` count as the same."""
    duplicate_in_flight: InFlight = "wait"
    conflict_names: Literal["jobs", "nothing", "everything"] = "jobs"
    """
    What the `details` of an `idempotency_conflict` identify.

    `"everything"` adds runs, and the first job of a duplicate that is still in flight.
    """
    estimates_use_write_limit: bool = True
    """Whether estimates count against the key's write limit, or have an allowance of their own."""
    estimate_clamps_duration: bool = False
    """
    Whether the estimate prices the nearest duration that the catalog lists, and not the one asked.

    A longer video then costs more than its estimate, in proportion to its length.
    """
    failed_job_keeps_key: bool = True
    refusal_keeps_key: bool = True
    """Whether a key that got a 402, or a spend limit's 403, keeps getting that error."""
    replay_shows_progress: bool = False
    """Whether a replayed receipt shows the job as it is now, and not as it was accepted."""
    hit_beside_data: bool = False
    """Whether a run's `idempotency_hit` is next to `data` in the reply, instead of inside it."""
    run_shape: RunShape = "flat"
    runs_in_job_list: bool = False
    runs_post_webhooks: bool = False
    artifacts_redirect: bool = False
