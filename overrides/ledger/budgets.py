"""`Budget` and tags: what a caller attaches to paid calls. Neither is part of a call's key."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Literal

from ..errors import InputError, shown
from ..money import read_budget, to_usd
from ..runtime.call import Usd
from ..runtime.public import public
from ..transport.flow import Flow, block
from ..transport.settings import read_name, tidy
from .records import Account

MAX_BUDGETS = 32
MAX_TAGS = 32

_zones: dict[str, tzinfo] = {"UTC": UTC}


@public()
@dataclass(frozen=True, init=False)
class Budget:
    """
    A spending limit shared by all the calls that name it, in every worker.

    With `per="day"` or `per="month"` it starts again at midnight in the IANA time zone `tz`. The
    ledger stores what was spent and not the limit, so you can change the limit at any time.
    """

    name: str
    limit_usd: Decimal
    per: Literal["day", "month"] | None
    tz: str

    def __init__(
        self, name: str, limit_usd: Usd, per: Literal["day", "month"] | None = None, tz: str = "UTC"
    ) -> None:
        vars(self).update(
            name=read_name(name, "A budget's name"),
            limit_usd=to_usd(read_budget(limit_usd)),
            per=_read_period(per),
            tz=_read_zone(tz),
        )


def period_of(budget: Budget, now: float) -> tuple[datetime, datetime] | None:
    """Return the start and the end of the period that holds `now`, if the budget has periods."""
    if budget.per is None:
        return None
    local = datetime.fromtimestamp(now, time_zone(budget.tz))
    start = local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    if budget.per == "day":
        return start, start + timedelta(days=1)
    start = start.replace(day=1)
    return start, (start + timedelta(days=31)).replace(day=1)


def period_name(budget: Budget, now: float) -> str:
    """Name the period that holds `now`. The name is a stored format."""
    period = period_of(budget, now)
    return f"{budget.per}/{period[0].isoformat()}/{budget.name}" if period else f"all/{budget.name}"


def budget_account(scope: str, budget: Budget, now: float) -> Account:
    period = period_of(budget, now)
    name = f"{scope}/budget/{period_name(budget, now)}"
    resets_at = period[1] if period else None
    return Account(name, read_budget(budget.limit_usd), budget=budget.name, resets_at=resets_at)


def time_zone(name: str) -> tzinfo:
    if name not in _zones:
        from zoneinfo import ZoneInfo

        try:
            _zones[name] = ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise InputError(
                "A budget's tz must be an IANA time zone such as 'Asia/Seoul', in that letter "
                f"case, not {shown(name)}. If the name is right, install the tzdata package."
            ) from None
    return _zones[name]


def load_time_zones(budgets: Iterable[Budget]) -> Flow[None]:
    """Check and load the budgets' time zones, away from the event loop."""
    if names := [budget.tz for budget in budgets if budget.tz not in _zones]:
        yield from block(lambda: list(map(time_zone, names)))


def read_budgets(given: Iterable[Budget] | None) -> tuple[Budget, ...]:
    """Check the budgets of one call. If a name is given twice, the lower limit applies."""
    if not isinstance(given, Iterable | None) or isinstance(given, str | Mapping):
        raise InputError(f"budgets must be a list of Budget objects, not {shown(given)}.")
    budgets: dict[str, Budget] = {}
    for budget in given or ():
        if not isinstance(budget, Budget):
            raise InputError(f"Each item of budgets must be a Budget, not {shown(budget)}.")
        other = budgets.get(budget.name, budget)
        if other.per != budget.per or (budget.per and other.tz != budget.tz):
            raise InputError(
                f"The budget {budget.name!r} is given with two periods or time zones: {other} and "
                f"{budget}. Give each its own name."
            )
        budgets[budget.name] = min(other, budget, key=lambda each: each.limit_usd)
        if len(budgets) > MAX_BUDGETS:
            raise InputError(f"A call can have at most {MAX_BUDGETS} budgets.")
    return tuple(budgets.values())


def read_tags(given: Mapping[str, object] | None) -> dict[str, str]:
    """Check tags. Like business ids, whole numbers and UUIDs become text."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f"tags must be a dict such as {{'tenant': 'acme'}}, not {shown(given)}.")
    if len(given) > MAX_TAGS:
        raise InputError(f"A call can have at most {MAX_TAGS} tags, not {len(given):,}.")
    return {
        read_name(name, "A tag's name"): read_name(value, f"The tag {name!r}")
        for name, value in given.items()
    }


def _read_period(given: object) -> str | None:
    if given is None:
        return None
    period = tidy(given).lower() if isinstance(given, str) else None
    if period not in ("day", "month"):
        raise InputError(f"A budget's per must be None, 'day' or 'month', not {shown(given)}.")
    return period


def _read_zone(given: object) -> str:
    # The text of a ZoneInfo is its name.
    name = read_name(str(given) if isinstance(given, tzinfo) else given, "A budget's tz")
    name = "UTC" if name.upper() == "UTC" else name
    # Checking a name reads a file. On an event loop, `load_time_zones` does the check later.
    if not _is_on_event_loop():
        time_zone(name)
    return name


def _is_on_event_loop() -> bool:
    try:
        return bool(sys.modules["asyncio"].get_running_loop())
    except (KeyError, RuntimeError):
        return False
