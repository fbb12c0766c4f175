"""The description of a call that a generated method builds, before it is encoded or checked."""

import enum
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import IO, Any, Final, NamedTuple, TypeAlias

from .public import public

CAP_FIELD: Final = "generation_spend_cap_usd"

#: An amount of US dollars.
Usd: TypeAlias = int | float | Decimal
#: The content of a file: its bytes, or a file that is open in binary mode.
Content: TypeAlias = bytes | IO[bytes]
#: A file in a multipart body: its content, or (name, content), or (name, content, media type).
FilePart: TypeAlias = Content | tuple[str, Content] | tuple[str, Content, str]


@public()
class Unset(enum.Enum):
    """The type of `UNSET`: a field that was left out, which is not the same as a null."""

    UNSET = enum.auto()

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "UNSET"


#: The default of every optional argument, and the value of a field that a reply does not have.
UNSET: Final = Unset.UNSET


class Operation(NamedTuple):
    """What Sume's OpenAPI document, and our overlay on it, say about one route."""

    method: str
    #: A template such as `/v1/jobs/{id}`.
    path: str
    paid: bool = False
    #: The body has the cap field, so Sume enforces the cap. Otherwise the client does.
    cap_in_body: bool = False
    #: It is safe to retry even if an earlier attempt may have reached Sume. A read always is.
    resendable: bool = False
    #: A paid route that is known to start a job or run, so a 2xx reply must name one.
    makes_job: bool = False
    #: A write that nothing shows to be paid or free. It is paid, unless the caller says otherwise.
    may_be_free: bool = False

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


class Call(NamedTuple):
    """One use of an operation. Names are as Sume spells them. `UNSET` values are not sent."""

    operation: Operation
    #: One value for each `{placeholder}` of the path, in order.
    path: Sequence[object] = ()
    #: A list is sent as a repeated parameter, and a mapping as `name[key]`.
    query: Mapping[str, object] | None = None
    headers: Mapping[str, object] | None = None
    #: Plain JSON, which may contain objects that have `to_dict()`. The cap is added later.
    body: object = UNSET
    #: JSON, multipart and URL-encoded bodies are encoded; any other is `Content` or text.
    media_type: str = "application/json"
    extra_body: Mapping[str, object] | None = None
    timeout: float | None = None
    #: Send every `None` in the body as null, even for an optional field that cannot be null.
    keep_nulls: bool = False


class PaidOptions(NamedTuple):
    """The arguments that every paid call adds."""

    cap: Usd
    business_id: str | None = None
    take: int | str = 0
    idempotency_key: str | None = None
    allow_unpriced: bool = False


class Paging(NamedTuple):
    """Where a list's reply keeps its items and cursor, and which query field takes the cursor."""

    items: Sequence[str]
    cursor: Sequence[str]
    parameter: str


def dig(value: Any, *path: str) -> Any:
    """Return the value at `path` in plain JSON, or `None` if there is no such value."""
    for name in path:
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value
