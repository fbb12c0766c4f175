"""The ways in which a run ends early. The message is all that the user is shown."""


class Refusal(Exception):
    """The run cannot go on, and has changed nothing."""


class Unreachable(Refusal):
    """No connection could be made to the document's host."""
