"""How a generated method reads a 2xx reply. A `ValueError` means that it cannot be read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, get_args

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")


class Parser(Generic[T]):
    """Reads JSON as its type argument: `Parser[Job | None]().reply(response)`."""

    #: `typing` sets this to the subscripted class.
    __orig_class__: Any

    def reply(self, response: httpx.Response) -> T:
        try:
            return self.item(response.json() if response.content.strip() else None)
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None

    def item(self, value: Any) -> T:
        # Imported here because it brings attrs, which a paid call has no use for.
        from .models import decode, fits, options_of

        options = options_of(*get_args(self.__orig_class__))
        decoded = decode(options, value)
        # Documents declare an object with no fields when they mean that they do not say.
        is_declared = dict[str, Any] not in options
        if is_declared and decoded is value and not any(fits(each, value) for each in options):
            raise ValueError(f"{_describe(value)} is not what the document declares")
        return cast(T, decoded)


def text(response: httpx.Response) -> str:
    return response.text


def nothing(response: httpx.Response) -> None:
    return None


def undeclared(response: httpx.Response) -> Any:
    """Read a reply that the document says nothing about, going by its media type."""
    if not response.content:
        return None
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    return response.json() if media_type.endswith(("/json", "+json")) else response.content


def _describe(value: Any) -> str:
    return "an empty reply" if value is None else f"a reply of type {type(value).__name__}"
