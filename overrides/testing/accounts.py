"""Workspaces, their API keys and their money."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from decimal import Decimal

from .clock import timestamp
from .messages import Request
from .refusals import HttpError
from .settings import Settings, dollars


@dataclass(eq=False)
class Workspace:
    name: str
    balance: Decimal


@dataclass
class SpendLimit:
    usd: Decimal
    period: float
    resets_at: float
    spent: Decimal = Decimal(0)

    def check(self, usd: Decimal, now: float) -> None:
        if now >= self.resets_at:
            self.spent, self.resets_at = Decimal(0), now + self.period
        if self.spent + usd > self.usd:
            details = {
                "limit_usd": float(self.usd),
                "spend_usd": float(self.spent),
                "resets_at": timestamp(self.resets_at),
            }
            raise HttpError("api_key_spend_limit_exceeded", "The spend limit is reached.", details)


@dataclass(eq=False)
class Caller:
    """One API key, with its workspace and its spend limit."""

    api_key: str = field(repr=False)
    workspace: Workspace
    dashboard: bool
    limit: SpendLimit | None = None

    def check_funds(self, usd: Decimal, now: float) -> None:
        if usd > self.workspace.balance:
            details = {"required_usd": float(usd), "available_usd": float(self.workspace.balance)}
            raise HttpError(
                "insufficient_funds", "The balance is too low for this request.", details
            )
        if self.limit is not None:
            self.limit.check(usd, now)

    def pay(self, usd: Decimal) -> None:
        """Take money from the workspace. A negative amount is a refund."""
        self.workspace.balance -= usd
        if self.limit is not None:
            self.limit.spent = max(self.limit.spent + usd, Decimal(0))


class Accounts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.workspaces: dict[str, Workspace] = {}
        self.callers: dict[str, Caller] = {}

    def add_key(self, workspace: str, *, dashboard: bool = False) -> str:
        if workspace not in self.workspaces:
            balance = dollars(self._settings.opening_balance_usd)
            self.workspaces[workspace] = Workspace(workspace, balance)
        api_key = f"sume_live_fake{secrets.token_hex(12)}"
        self.callers[api_key] = Caller(api_key, self.workspaces[workspace], dashboard)
        return api_key

    def authenticate(self, request: Request) -> Caller:
        authorization = request.headers.get("authorization")
        api_key = request.headers.get("x-api-key")
        if authorization is None and api_key is None:
            raise _unauthorized("Missing API key. Send x-api-key or Authorization: Bearer.")
        if authorization is not None:
            if api_key is not None:
                raise _unauthorized("Send x-api-key or Authorization: Bearer, not both.")
            scheme, _, token = authorization.partition(" ")
            api_key = token if scheme.lower() == "bearer" else None
        if api_key is None or api_key not in self.callers:
            raise _unauthorized("Invalid API key.")
        return self.callers[api_key]


def _unauthorized(message: str) -> HttpError:
    return HttpError("unauthorized", message, public_reason="authentication_required")
