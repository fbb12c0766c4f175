"""The errors that stop a run. The user sees only their message."""


class Refusal(Exception):
    """The run cannot continue, and has changed nothing."""


class Unreachable(Refusal):
    """No connection could be made to the document's host."""
