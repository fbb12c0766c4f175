"""The normal form of an operation: its arguments, its reply and whether it is paid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from codegen.api.shapes import ANY, Shape
from codegen.spec.document import route_key
from codegen.spec.overlay import Pages

#: `body` is one field of the body, and `content` is the whole of it.
Location: TypeAlias = Literal["path", "body", "content", "query", "header", "cookie"]
#: How a value is written: by default, as JSON, one parameter per field, or with a separator.
Style: TypeAlias = Literal["plain", "json", "spread", ",", " ", "|"]


class Note(NamedTuple):
    """A remark for the drift report, such as a place that is typed more loosely than declared."""

    place: str
    reason: str


@dataclass(frozen=True)
class Argument:
    location: Location
    #: Its name in the request.
    name: str
    shape: Shape
    required: bool = False
    description: str = ""
    style: Style = "plain"
    #: A placeholder's number in the path. It stays the same if upstream renames the placeholder.
    position: int | None = None

    @property
    def key(self) -> str:
        return f"{self.location}:{self.name if self.position is None else self.position}"


@dataclass(frozen=True)
class Body:
    media_type: str
    #: It is a JSON object, a multipart body or a form, so `extra_body` can add to it.
    is_object: bool
    required: bool
    has_cap: bool = False


@dataclass(frozen=True)
class Reply:
    kind: Literal["json", "text", "stream", "nothing", "undeclared"]
    shape: Shape = ANY
    media_type: str = ""


class Response(NamedTuple):
    status: str
    description: str
    #: Its body is the route's `error`.
    has_error_model: bool = False


@dataclass(frozen=True)
class Payment:
    """Whether a route is paid, and how it may be sent. See `runtime.call.Operation`."""

    #: Why the route is paid. A free route has no reasons.
    reasons: tuple[str, ...] = ()
    cap_in_body: bool = False
    resendable: bool = False
    makes_job: bool = False

    @property
    def paid(self) -> bool:
        return bool(self.reasons)


@dataclass(frozen=True, eq=False)
class Route:
    method: str
    path: str
    summary: str
    description: str
    deprecated: bool
    arguments: tuple[Argument, ...]
    body: Body | None
    reply: Reply
    #: The body of an error response. It gets a model, although the call raises an exception.
    error: Shape
    responses: tuple[Response, ...]
    pages: Pages | None
    payment: Payment

    @property
    def key(self) -> str:
        return route_key(self.method, self.path)

    @property
    def slots(self) -> dict[str, Shape]:
        """The shape of each argument, of the reply and of the error, by its key in the lock."""
        arguments = {argument.key: argument.shape for argument in self.arguments}
        return {**arguments, "reply": self.reply.shape, "error": self.error}

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


@dataclass(frozen=True)
class Api:
    title: str
    version: str
    #: Whether we reconstructed the document ourselves, instead of getting it from Sume.
    reconstruction: bool
    routes: list[Route]
    notes: list[Note]
    #: Overlay entries that this document has made unnecessary, each with the reason.
    unneeded_entries: list[Note]
