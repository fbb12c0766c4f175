"""What Hypothesis chooses from: purchases, faults, lengths of time and versions of Sume."""

from operator import methodcaller
from typing import NamedTuple

from hypothesis import strategies as st

from tests.stateful.transport import Behaviour, CtrlC

#: The client's `key_retention`, and exactly how long the fake remembers a key.
RETENTION = 3600


class Intent(NamedTuple):
    #: `None` for an Agent Completion.
    model: str | None
    order: str


def _press_ctrl_c(request):
    raise CtrlC


def _fault(name, *args, **kwargs):
    return methodcaller(name, *args, **kwargs)


INTENTS = [Intent(model, order) for order in "ab" for model in (None, "kling-4", "wan-3.0")]
intents = st.sampled_from(INTENTS)

# Short waits, and waits that end just before or after the margin and the retention.
seconds = st.sampled_from([0, 1, 15, 200, 1700, RETENTION - 310, RETENTION - 1, RETENTION + 1])
behaviours = st.builds(Behaviour, seconds, st.lists(seconds, max_size=2).map(tuple), seconds)

#: Faults after which the client cannot know that Sume has charged it.
LOST_REPLIES = [
    _fault("drop"),
    _fault("timeout"),
    _fault("html", 502),
    _fault("html", 200),
    _fault("truncate"),
    _fault("corrupt"),
    _fault("rewrite", lambda _: {}),
    _fault("error", "internal_error", when="after"),
]
OTHER_FAULTS = [
    _fault("unreachable"),
    _fault("drop", when="before"),
    _fault("html", 504, when="before"),
    _fault("delay", 1),
    _fault("error", "rate_limited", retry_after=100),
    _fault("error", "provider_submission_failed", retryable=True),
    _fault("error", "provider_submission_failed", retryable=False),
    *(_fault("error", code) for code in ("queue_full", "overloaded", "unauthorized")),
    *(_fault("drop", on=on, times=4) for on in ("poll", "GET /v1/jobs", "/v1/open/*")),
    *(_fault("corrupt", on=on) for on in ("poll", "GET /v1/jobs", "/v1/open/*")),
]
faults = st.sampled_from(LOST_REPLIES) | st.sampled_from(OTHER_FAULTS)
interruptions = st.sampled_from(
    [_fault("call", _press_ctrl_c, when=when) for when in ("after", "before")]
)

#: Answers to what is not known about Sume.
versions_of_sume = st.fixed_dictionaries(
    {
        "duplicate_in_flight": st.sampled_from(
            ["wait", "idempotency_conflict", "idempotency_in_progress", "rate_limited"]
        ),
        "conflict_names": st.sampled_from(["jobs", "nothing", "everything"]),
        "run_shape": st.sampled_from(["flat", "job"]),
        "failed_job_keeps_key": st.booleans(),
        "refusal_keeps_key": st.booleans(),
        "replay_shows_progress": st.booleans(),
        "runs_in_job_list": st.booleans(),
        "job_seconds": st.sampled_from([0, 20]),
        "opening_balance_usd": st.sampled_from([100, 1]),
    }
)
