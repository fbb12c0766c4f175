"""Builds the request of a generated paid method without sending it, such as to adopt its job."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import InputError, shown
from ..jobs.handle import JobHandle
from ..jobs.result import Result, from_saved
from ..paid.prepare import prepare
from ..paid.recovery import adopt_purchase
from ..runtime.call import CAP_FIELD, Call, PaidOptions
from ..runtime.resource import Resource
from ..session import Session
from ..transport.flow import Flow

_OPTION_NAMES = PaidOptions._fields[1:]


class PaidMethod:
    """A bound method such as `sume.image_router.generate`, of either client."""

    def __init__(self, method: Callable[..., Any]) -> None:
        resource = getattr(method, "__self__", None)
        if not isinstance(resource, Resource) or method.__name__ not in resource._paid_modules:
            raise InputError("Pass a paid method of a client, such as sume.image_router.generate.")
        #: Its dotted name, such as `image_router.generate`.
        self.name = f"{resource._name}.{method.__name__}"
        self.session: Session = resource._client._session
        self._signature = inspect.signature(method)
        self._build = resource._builder(method.__name__)
        # Not the `paid=` of a route that may be free: here it is always paid.
        self._names = {*inspect.signature(self._build).parameters, CAP_FIELD, *_OPTION_NAMES}

    def build(self, arguments: Mapping[str, Any]) -> tuple[Call, PaidOptions]:
        """Return what the method would submit. Path parameters are given by name too."""
        if unknown := [name for name in arguments if name not in self._names]:
            raise InputError(
                f"{self.name}() got an unexpected keyword argument {shown(unknown[0])}. "
                "Correct the arguments."
            )
        try:
            given = self._signature.bind(**arguments).arguments
        except TypeError as error:
            raise InputError(f"{self.name}() is {error}. Correct the arguments.") from None
        options = {name: given.pop(name) for name in _OPTION_NAMES if name in given}
        cap = given.pop(CAP_FIELD, None)
        return self._build(**given), PaidOptions(cap, **options)


def adopt(
    caller: Session,
    method: Callable[..., Any],
    bought: str | Mapping[str, Any] | JobHandle | Result | None,
    request: dict[str, Any],
) -> Flow[JobHandle]:
    paid_method, own_id = PaidMethod(method), inspect.signature(method).parameters.get("id")
    if bought is not None:
        handle = from_saved(bought)
        job_id, status_url = handle.id, handle.status_url
    elif "id" in request and not (own_id and own_id.default is own_id.empty):
        job_id, status_url = request.pop("id"), request.pop("status_url", None)
    else:
        raise InputError(
            f"Name the job that was bought after the method: adopt(sume.{paid_method.name}, "
            "job_id, ...). For a run, pass a dict with its id and status_url there."
        )
    session = caller.shared_with(paid_method.session)
    intent = prepare(session, *paid_method.build(request))
    return adopt_purchase(session, intent, job_id, status_url)
