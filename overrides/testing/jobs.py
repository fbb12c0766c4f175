"""
Holds each workspace's money, and moves its jobs along: queued, processing, ended, billed.

There is no background thread. Each job stores the time of its next step. Before the fake reads or
changes any state, `Jobs.run_due_steps` applies the steps that are due, in order of time.
"""

import heapq
import math
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import Any, Literal

from ..runtime.public import public
from .catalog import PaidRoute
from .messages import JSON, HttpError, timestamp
from .settings import Settings

Status = Literal["queued", "processing", "completed", "failed", "canceled", "expired"]
Stage = Literal["queued", "processing"]


@public("sume_client.testing")
@dataclass(slots=True, kw_only=True)
class Charge:
    """One purchase. A job that fails later still has a charge. A refused submit has none."""

    id: str
    """The job's or the run's id."""
    path: str
    idempotency_key: str | None
    body: dict[str, Any]
    usd: Decimal
    """The amount reserved at first, and the real cost once that is final."""
    workspace: str
    refunded: bool = False


@dataclass(eq=False)
class Workspace:
    name: str
    balance: Decimal
    queue: OrderedDict[str, "Job"] = field(default_factory=OrderedDict)
    running: int = 0


@dataclass(eq=False)
class Caller:
    """One API key. It may spend `limit_usd` in each period."""

    api_key: str = field(repr=False)
    workspace: Workspace
    dashboard: bool
    limit_usd: Decimal | None = None
    period: float = math.inf
    resets_at: float = math.inf
    spent: Decimal = Decimal(0)

    def check_funds(self, usd: Decimal, now: float) -> None:
        if usd > self.workspace.balance:
            amounts = {"required_usd": float(usd), "available_usd": float(self.workspace.balance)}
            raise HttpError(
                "insufficient_funds", "The balance is too low for this request.", amounts
            )
        if now >= self.resets_at:
            self.spent, self.resets_at = Decimal(0), now + self.period
        if self.limit_usd is not None and self.spent + usd > self.limit_usd:
            details = {
                "limit_usd": float(self.limit_usd),
                "spend_usd": float(self.spent),
                "resets_at": timestamp(self.resets_at),
            }
            raise HttpError("api_key_spend_limit_exceeded", "The spend limit is reached.", details)

    def pay(self, usd: Decimal) -> None:
        """Take money from the workspace. A negative amount is a refund."""
        self.workspace.balance -= usd
        self.spent = max(self.spent + usd, Decimal(0))


@dataclass(slots=True, kw_only=True, eq=False)
class Job:
    """A job, or an Agent Completion's run."""

    id: str
    caller: Caller
    charge: Charge
    model: str
    route: PaidRoute
    artifact_bytes: int
    media_origin: str
    """The address of the media host for the caller who submitted the job."""
    reserved: Decimal
    cost: Decimal
    created_at: float
    listed: bool
    outcome: Status = "completed"
    """How the job will end, unless it is cancelled."""
    error: HttpError | None = None
    forgotten: bool = False

    status: Status = "queued"
    started_at: float | None = None
    ended_at: float | None = None
    settled: bool = False

    held_at: Stage | None = None
    polls_left: int = 0
    not_before: float = 0
    due: float | None = None
    """When the job takes its next step."""

    @property
    def workspace(self) -> Workspace:
        return self.caller.workspace

    @property
    def terminal(self) -> bool:
        return self.ended_at is not None

    @property
    def type(self) -> str:
        return "agent_run" if self.route.is_run else f"{self.route.output}_generation"


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._timeline: list[tuple[float, str]] = []
        self.by_id: dict[str, Job] = {}
        self.unannounced: deque[tuple[Job, float]] = deque()  # Ended jobs, for the webhooks.
        self.clock_offset = time.time() - time.monotonic()
        self.workspaces: dict[str, Workspace] = {}
        self.hold_at: Stage | None = None
        self.next_failures: deque[tuple[Status, HttpError | None]] = deque()
        self.next_costs: deque[Decimal] = deque()

    def now(self) -> float:
        """The fake's Unix time. It ignores changes to the system clock, and a test can move it."""
        return time.monotonic() + self.clock_offset

    def limits(self, workspace: Workspace) -> JSON:
        queued = len(workspace.queue)
        capacity = self._settings.concurrency_limit + self._settings.queued_jobs_limit
        accepted = workspace.running + queued
        remaining = max(capacity - accepted, 0)
        return {
            "tier": "fake",
            "plan_id": "fake",
            "limit_source": "plan",
            "concurrency_limit": self._settings.concurrency_limit,
            "queued_jobs_limit": self._settings.queued_jobs_limit,
            "accepted_generation_jobs_limit": capacity,
            "active_generation_jobs": workspace.running,
            "queued_generation_jobs": queued,
            "accepted_generation_jobs": accepted,
            "queue_capacity_remaining": remaining,
            "wave_size_hint": remaining,
        }

    def enqueue(self, job: Job) -> None:
        if self.next_failures:
            job.outcome, job.error = self.next_failures.popleft()
        if self.next_costs:
            job.cost = self.next_costs.popleft()
        job.held_at = self.hold_at
        job.workspace.queue[job.id] = job
        self._start_queued(job.workspace, job.created_at)

    def end(self, job: Job, status: Status, now: float) -> None:
        job.workspace.queue.pop(job.id, None)
        job.status, job.ended_at = status, now
        self.unannounced.append((job, now))
        if status == "completed":
            job.polls_left = self._settings.capture_polls
            self._schedule(job, now)
        else:
            job.caller.pay(-job.reserved)
            job.settled = job.charge.refunded = True

    def release(self, job_id: str | None) -> None:
        if job_id is None:
            self.hold_at = None
        now = self.now()
        for job in self.by_id.values() if job_id is None else [self.by_id[job_id]]:
            if job.held_at == job.status == "processing":
                self._schedule(job, now)
            job.held_at = None
        self.run_due_steps()

    def count_poll(self, job: Job) -> None:
        if job.polls_left and job.held_at is None:
            job.polls_left -= 1
            self._schedule(job, self.now())

    def run_due_steps(self) -> None:
        now = self.now()
        for workspace in self.workspaces.values():  # A test may have raised the concurrency limit.
            self._start_queued(workspace, now)
        while self._timeline and self._timeline[0][0] <= now:
            due, job_id = heapq.heappop(self._timeline)
            job = self.by_id[job_id]
            if job.due != due:  # A poll has rescheduled the job, so this entry is out of date.
                continue
            job.due, job.polls_left = None, 0
            if job.terminal:
                job.caller.pay(job.cost - job.reserved)
                job.charge.usd, job.settled = job.cost, True
            else:
                self.end(job, job.outcome, due)
                job.workspace.running -= 1
                self._start_queued(job.workspace, due)

    def _start_queued(self, workspace: Workspace, now: float) -> None:
        # A job that is held in the queue fills it, but other jobs can pass it.
        ready = (job for job in workspace.queue.values() if job.held_at != "queued")
        room = max(self._settings.concurrency_limit - workspace.running, 0)
        for job in list(islice(ready, room)):
            del workspace.queue[job.id]
            workspace.running += 1
            job.status, job.started_at = "processing", now
            job.polls_left = self._settings.job_polls
            job.not_before = now + self._settings.job_seconds
            if job.held_at is None:
                self._schedule(job, now)

    def _schedule(self, job: Job, now: float) -> None:
        # A job waits only so long for a poll, so that a dead caller cannot block the queue.
        poll_wait = self._settings.unpolled_seconds if job.polls_left else 0
        job.due = max(job.not_before, now + poll_wait)
        heapq.heappush(self._timeline, (job.due, job.id))
