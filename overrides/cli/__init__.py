"""`sume-client`, the operators' command. `parser.py` names the function behind each command."""

import os
import sys
from collections.abc import Sequence

from ..errors import InputError, SumeError
from .output import Report, show, show_error
from .parser import parse

OK, FAILED, MISUSED = 0, 1, 2
#: The exit codes that a shell reports after SIGINT and SIGPIPE.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes again as it exits, and would print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    return status


def _run(argv: Sequence[str]) -> int:
    as_json = "--json" in argv  # known even when the rest cannot be parsed
    try:
        arguments = parse(argv)
        outcome: Report | int = OK if arguments is None else arguments.run(arguments)
    except SumeError as error:
        show_error(error, as_json=as_json)
        return MISUSED if isinstance(error, InputError) else FAILED
    if isinstance(outcome, int):
        return outcome
    show(outcome, as_json=as_json)
    return OK if outcome.ok else FAILED
