"""Who a request comes from, and what they may use. Put your own login in `authenticate`."""

import os
import secrets
from typing import Any

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(authorization: str | None) -> str:
    for user in os.environ["USER_TOKENS"].split(","):
        name, _, token = user.strip().partition(":")
        if token and secrets.compare_digest(
            f"Bearer {token}".encode(), (authorization or "").encode()
        ):
            return name
    raise Auth.exceptions.HTTPException(401, "Send the header 'Authorization: Bearer TOKEN'.")


@auth.on
async def refuse_the_rest(ctx: Auth.types.AuthContext, value: Any) -> bool:
    return False


@auth.on(resources="assistants", actions=["read", "search"])
async def show_assistants(ctx: Auth.types.AuthContext, value: Any) -> bool:
    return True


@auth.on.threads
async def only_your_own(ctx: Auth.types.AuthContext, value: Any) -> dict[str, Any]:
    """Mark what a user makes as theirs, and show them nothing else."""
    owner = {"owner": ctx.user.identity}
    value.setdefault("metadata", {}).update(owner)
    return owner


@auth.on.threads.create_run
async def start_run(ctx: Auth.types.AuthContext, value: Any) -> dict[str, Any]:
    """A Regenerate button starts from a checkpoint with no input. Make that a new request."""
    run = value["kwargs"]
    settings = run["config"]["configurable"]
    if settings.get("checkpoint_id") and not (run["input"] or run["command"]):
        settings.setdefault("sume_request_id", str(value["run_id"]))
    return await only_your_own(ctx, value)
