"""What a tool needs from its host, which is the agent framework that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from .records import Generation


class Call(NamedTuple):
    """A tool's name and its unchecked arguments."""

    name: str
    arguments: Any


class StepCall(NamedTuple):
    """One call in the model's last message. It is known by its position, because ids can repeat."""

    #: As it appears in the message.
    written: Call
    #: As it will run. A reviewer or a wrapper can change it without changing the message.
    executed: Call
    #: Whether we know that the model wrote `executed` itself. Only then can it be a rewording.
    is_from_model: bool


class ModelInput(NamedTuple):
    """Digests of what the model was asked when it wrote its last message."""

    #: Everything in the input that people and the application wrote.
    context: str
    #: The same, without the earlier turns.
    prompt: str
    #: The id of the human message that it answers.
    message_id: str | None
    #: The application's id for the request.
    request_id: str | None
    #: Whether the turn added nothing to a finished conversation. This happens when a request is
    #: delivered again under its old message id.
    repeats_conversation: bool
    #: The contexts of this turn's earlier steps in which a tool raised an error.
    failed_contexts: Sequence[str]
    #: What the user last wrote, as plain text.
    user_text: str


class History(NamedTuple):
    """The results that this branch of the conversation received before the current step."""

    records: Sequence[Generation]
    #: The name of the current turn.
    turn: str
    #: The lowest take that is sure to be unused. It is above 0 only if the host lost records.
    first_take: int


class Context(Protocol):
    """The conversation, at the step where the model has asked for some tool calls."""

    @property
    def state(self) -> Any:
        """The state, passed to options that are functions. `None` outside an agent."""

    @property
    def business_id(self) -> str:
        """The application's id for the customer's order. Raises if the host cannot find one."""

    @property
    def label(self) -> str | None:
        """The application's label. With a new one, the same request is bought again."""

    @property
    def calls(self) -> Sequence[StepCall]: ...

    @property
    def history(self) -> History: ...

    @property
    def model_input(self) -> ModelInput | None:
        """`None` if the host did not see the model's input."""


class Approver(Protocol):
    """Asks a person. The host pauses the task, and later runs it again from its start."""

    @property
    def task(self) -> str:
        """A name that stays the same each time the paused task runs."""

    def given_answers(self) -> list[object]:
        """Return every answer that the task has been given, oldest first."""

    def consume(self, count: int) -> None:
        """Mark `count` answers as used by us, so that no other question receives them."""

    def ask(self, question: dict[str, Any]) -> object:
        """Pause the task, or return an answer that is already waiting."""
