"""What a generated paid method would buy, for callers that decide for themselves when to buy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ..errors import InputError
from ..runtime.call import CAP_FIELD, Call, PaidOptions
from ..session import Session


class _Captured(Exception):
    def __init__(self, call: Call, terms: PaidOptions) -> None:
        self.call, self.terms = call, terms


class _Recorder:
    """Stands in for the client."""

    def _submit(self, call: Call, terms: PaidOptions) -> NoReturn:
        raise _Captured(call, terms)


class PaidMethod:
    """A bound method such as `sume.image_router.generate`, of either client."""

    def __init__(self, method: Callable[..., Any]) -> None:
        resource = getattr(method, "__self__", None)
        self._signature = inspect.signature(method)
        if not hasattr(resource, "_client") or CAP_FIELD not in self._signature.parameters:
            raise InputError("Pass a paid method of a client, such as sume.image_router.generate.")
        owner: Any = resource
        #: Its dotted name, such as `image_router.generate`.
        self.name = f"{owner._name}.{method.__name__}".lstrip(".")
        self.session: Session = owner._client._session
        self._method = getattr(type(owner)(_Recorder()), method.__name__)

    def build(self, arguments: Mapping[str, Any]) -> tuple[Call, PaidOptions]:
        """Return what the method would submit. Path parameters are given by name too."""
        named = dict(arguments)
        parameters = self._signature.parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.name in named]
        try:
            # An async method needs no loop: it reaches the recorder before it awaits anything.
            self._method(*[named.pop(name) for name in positional], **named).send(None)
        except _Captured as captured:
            return captured.call, captured.terms
        except TypeError as error:
            raise InputError(f"{error}. Correct the arguments.") from None
        raise AssertionError(f"{self.name} submitted nothing")
