"""
What generated methods are made of: the base class of a resource, and the readers of a 2xx reply.

A reader raises `ValueError` if the reply cannot be read.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args

import httpx

from ..errors import UnexpectedReplyError
from .call import Call

T = TypeVar("T")


class Resource(Generic[T]):
    """A group of methods whose routes share a path."""

    #: Where it is on the client, such as `agent.completions`.
    _name: ClassVar[str]
    #: For each paid method, the submodule that has its `build` function.
    _paid_modules: ClassVar[Mapping[str, str]] = {}

    def __init__(self, client: T) -> None:
        self._client = client

    def __repr__(self) -> str:
        return f"<sume.{self._name}>"

    def _builder(self, method: str) -> Callable[..., Call]:
        """Return the function that turns a paid method's own arguments into a `Call`."""
        module = import_module(f"{type(self).__module__}.{self._paid_modules[method]}")
        return cast(Callable[..., Call], module.build)


class Parser(Generic[T]):
    """Reads JSON as its type argument: `Parser[Job | None]().reply(response)`."""

    #: `typing` sets this to the subscripted class.
    __orig_class__: Any

    def reply(self, response: httpx.Response) -> T:
        try:
            return self._decode(response.json() if response.content.strip() else None)
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None

    def item(self, value: Any) -> T:
        """Read one item of a page. It raises our own error: no caller converts a `ValueError`."""
        try:
            return self._decode(value)
        except (ValueError, RecursionError):
            raise UnexpectedReplyError(
                "An item in the list is not what Sume's document declares. Use sume.request() to "
                "see the reply as plain JSON.",
                status_code=200,
            ) from None

    def _decode(self, value: Any) -> T:
        # Imported here because it imports attrs, which a paid call does not need.
        from .models import decode, fits, options_of

        options = options_of(*get_args(self.__orig_class__))
        decoded = decode(options, value)
        # In practice, an object with no declared fields means that the reply can be anything.
        is_declared = dict[str, Any] not in options
        if is_declared and decoded is value and not any(fits(each, value) for each in options):
            got = "an empty reply" if value is None else f"a reply of type {type(value).__name__}"
            raise ValueError(f"{got} is not what the document declares")
        return cast(T, decoded)


def text(response: httpx.Response) -> str:
    try:
        decoded = response.content.decode(response.encoding or "utf-8", "replace")
    except LookupError as error:  # Python has codecs that are not for text, such as `hex`.
        raise ValueError(error) from None
    return decoded.removeprefix("\ufeff")


def nothing(response: httpx.Response) -> None:
    return None


def undeclared(response: httpx.Response) -> Any:
    """Read a reply that the document does not describe, according to its media type."""
    if not response.content:
        return None
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    return response.json() if media_type.endswith(("/json", "+json")) else response.content
