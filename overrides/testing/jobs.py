"""
Moves each job through its stages: queued, processing, ended, and finally billed.

There is no background thread. Each job stores the time of its next step. Before the fake reads or
changes any state, `Jobs.run_due_steps` applies the steps that are due, in order of time.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from .accounts import Caller, Workspace
from .charges import Charge
from .clock import Clock
from .messages import JSON
from .refusals import HttpError
from .settings import Settings

Status = Literal["queued", "processing", "completed", "failed", "canceled", "expired"]
Stage = Literal["queued", "processing"]
Output = Literal["image", "video", "audio", "file"]


@dataclass(slots=True, kw_only=True, eq=False)
class Job:
    """A job, or an Agent Completion's run."""

    id: str
    caller: Caller
    charge: Charge
    model: str
    output: Output
    is_run: bool
    artifact_bytes: int
    media_origin: str
    """The address of the media host for the caller who submitted the job."""
    reserved: Decimal
    cost: Decimal
    created_at: float
    failure: HttpError | Literal["expired"] | None = None
    """How the job has ended or will end, unless it completes."""
    forgotten: bool = False

    status: Status = "queued"
    started_at: float | None = None
    ended_at: float | None = None
    settled: bool = False
    position: int | None = None
    """Its place in the workspace's job list, if it is listed."""

    held_at: Stage | None = None
    polls_left: int = 0
    not_before: float = 0
    due: float | None = None
    """When the job takes its next step."""

    @property
    def terminal(self) -> bool:
        return self.ended_at is not None

    @property
    def type(self) -> str:
        return "agent_run" if self.is_run else f"{self.output}_generation"


@dataclass
class Queue:
    """One workspace's jobs."""

    listed: list[Job] = field(default_factory=list)
    waiting: OrderedDict[str, Job] = field(default_factory=OrderedDict)
    running: int = 0
    held_back: int = 0
    """Jobs held by `hold("queued")`. They fill the queue, but other jobs can pass them."""

    @property
    def queued(self) -> int:
        return len(self.waiting) + self.held_back


class Jobs:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._timeline: list[tuple[float, str]] = []
        self._held: dict[str, Job] = {}
        self.by_id: dict[str, Job] = {}
        self.ended: list[Job] = []
        self.queues: defaultdict[Workspace, Queue] = defaultdict(Queue)
        self.hold_at: Stage | None = None
        self.next_failures: deque[HttpError | Literal["expired"]] = deque()
        self.next_costs: deque[Decimal] = deque()

    def limits(self, workspace: Workspace) -> JSON:
        queue = self.queues[workspace]
        capacity = self._settings.concurrency_limit + self._settings.queued_jobs_limit
        accepted = queue.running + queue.queued
        remaining = max(capacity - accepted, 0)
        return {
            "tier": "fake",
            "plan_id": "fake",
            "limit_source": "plan",
            "concurrency_limit": self._settings.concurrency_limit,
            "queued_jobs_limit": self._settings.queued_jobs_limit,
            "accepted_generation_jobs_limit": capacity,
            "active_generation_jobs": queue.running,
            "queued_generation_jobs": queue.queued,
            "accepted_generation_jobs": accepted,
            "queue_capacity_remaining": remaining,
            "wave_size_hint": remaining,
        }

    def accept(self, job: Job) -> None:
        queue = self._register(job)
        job.caller.pay(job.reserved)
        if self.next_failures:
            job.failure = self.next_failures.popleft()
        if self.next_costs:
            job.cost = self.next_costs.popleft()
        if self.hold_at is not None:
            job.held_at = self.hold_at
            self._held[job.id] = job
        if job.held_at == "queued":
            queue.held_back += 1
        else:
            queue.waiting[job.id] = job
            self._start_waiting(queue, job.created_at)

    def reject(self, job: Job, failure: HttpError) -> None:
        """Record a job that failed during its submit. Nothing is charged for it."""
        self._register(job)
        job.failure, job.status, job.ended_at = failure, "failed", job.created_at
        self.ended.append(job)
        job.settled = job.charge.refunded = True

    def cancel(self, job: Job) -> None:
        queue = self.queues[job.caller.workspace]
        if queue.waiting.pop(job.id, None) is None:
            queue.held_back -= 1
        self._held.pop(job.id, None)
        job.status, job.ended_at = "canceled", self._clock.now()
        self.ended.append(job)
        self._refund(job)

    def release(self, job_id: str | None) -> None:
        if job_id is None:
            self.hold_at = None
        now = self._clock.now()
        for held_id in list(self._held) if job_id is None else [job_id]:
            job = self._held.pop(held_id)
            stage, job.held_at = job.held_at, None
            queue = self.queues[job.caller.workspace]
            if stage == "queued":
                queue.held_back -= 1
                queue.waiting[job.id] = job
                self._start_waiting(queue, now)
            elif job.status == "processing":
                self._schedule(job, now)

    def count_poll(self, job: Job) -> None:
        if job.polls_left and job.held_at is None:
            job.polls_left -= 1
            self._schedule(job, self._clock.now())

    def run_due_steps(self) -> None:
        now = self._clock.now()
        for queue in self.queues.values():  # A test may have raised the concurrency limit.
            self._start_waiting(queue, now)
        while self._timeline and self._timeline[0][0] <= now:
            due, job_id = heapq.heappop(self._timeline)
            job = self.by_id[job_id]
            if job.due != due:  # A poll has rescheduled the job, so this entry is out of date.
                continue
            job.due, job.polls_left = None, 0
            if job.terminal:
                self._capture(job)
            else:
                self._end(job, due)

    def _register(self, job: Job) -> Queue:
        queue = self.queues[job.caller.workspace]
        self.by_id[job.id] = job
        if not job.is_run or self._settings.runs_in_job_list:
            job.position = len(queue.listed)
            queue.listed.append(job)
        return queue

    def _start_waiting(self, queue: Queue, now: float) -> None:
        while queue.waiting and queue.running < self._settings.concurrency_limit:
            _, job = queue.waiting.popitem(last=False)
            queue.running += 1
            job.status, job.started_at = "processing", now
            job.polls_left = self._settings.job_polls
            job.not_before = now + self._settings.job_seconds
            if job.held_at is None:
                self._schedule(job, now)

    def _schedule(self, job: Job, now: float) -> None:
        # A job waits at most `unpolled_seconds` for a poll, so a dead caller cannot block the
        # queue.
        poll_wait = self._settings.unpolled_seconds if job.polls_left else 0
        job.due = max(job.not_before, now + poll_wait)
        heapq.heappush(self._timeline, (job.due, job.id))

    def _end(self, job: Job, now: float) -> None:
        job.ended_at = now
        self.ended.append(job)
        if job.failure is None:
            job.status, job.polls_left = "completed", self._settings.capture_polls
            self._schedule(job, now)
        else:
            job.status = "expired" if job.failure == "expired" else "failed"
            self._refund(job)
        queue = self.queues[job.caller.workspace]
        queue.running -= 1
        self._start_waiting(queue, now)

    def _capture(self, job: Job) -> None:
        job.caller.pay(job.cost - job.reserved)
        job.charge.usd, job.settled = job.cost, True

    def _refund(self, job: Job) -> None:
        job.caller.pay(-job.reserved)
        job.settled = job.charge.refunded = True
