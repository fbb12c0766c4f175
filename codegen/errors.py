"""The errors that stop a run. The user sees only their message."""


class CodegenError(Exception):
    """The run cannot continue, and has changed nothing."""


class Unreachable(CodegenError):
    """No connection could be made to the document's host."""
