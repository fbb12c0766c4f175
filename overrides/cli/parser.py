"""The commands and their options, which users' scripts depend on, and how values are read."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NoReturn, get_args

from sume_client import __version__

from ..errors import InputError
from ..ledger.records import ClaimState
from ..money import MAX_USD, read_micros, to_usd
from ..runtime.lazy import require_extra
from ..transport.settings import tidy
from . import ledger
from .doctor import doctor
from .live import live
from .output import Report

_SETTINGS = {
    "--base-url": ("URL", "default: SUME_API_BASE_URL, or Sume's API"),
    "--ledger": ("URL", "default: SUME_LEDGER_URL, or the file in your state directory"),
    "--namespace": ("NAME", "default: SUME_NAMESPACE, or the API key's own records"),
}
_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
# No `m`: someone who meant six months would prune all but the last six minutes.
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], "seconds"),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], "minutes"),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], "hours"),
    **dict.fromkeys(["d", "day", "days"], "days"),
    **dict.fromkeys(["w", "wk", "wks", "week", "weeks"], "weeks"),
}


class _Parser(ArgumentParser):
    def __init__(self, *, settings: Sequence[str] = tuple(_SETTINGS), **options: Any) -> None:
        # No abbreviations: a new option with the same first letters would break them.
        super().__init__(allow_abbrev=False, **options)
        # Each level has these, with no default, so that they may come before or after a command.
        shared = self.add_argument_group("settings", "The API key is read from SUME_API_KEY.")
        for name in settings:
            metavar, help = _SETTINGS[name]
            shared.add_argument(name, metavar=metavar, help=help, default=SUPPRESS)
        shared.add_argument("--json", action="store_true", help="print JSON", default=SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> Namespace | None:
    """Return the arguments, or `None` once the help or the version has been printed."""
    parser = _Parser(prog="sume-client", description="Check a Sume client and manage its ledger.")
    parser.add_argument("--version", action="version", version=f"sume-client {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _add(commands, "doctor", doctor, "Check the key, the base URL and the ledger. It is free.")
    _add_ledger(_add(commands, "ledger", None, "Read and repair the record of paid calls."))
    _add(commands, "demo", demo, "Replay an agent against a simulated Sume.", settings=[])

    about = "Test what the client assumes about Sume. It is free without --max-usd."
    command = _add(commands, "live", live, about, settings=["--base-url"])
    command.add_argument(
        "--max-usd", type=dollars, metavar="USD", help="buy one image, spending at most this in all"
    )
    command.add_argument(
        "--wait", type=duration, default="5min", metavar="TIME", help="for the image; default: 5min"
    )
    defaults = Namespace(base_url=None, ledger=None, namespace=None, json=False)
    try:
        return parser.parse_args(argv, defaults)
    except SystemExit:
        return None


def _add_ledger(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    command = _add(commands, "list", ledger.list_claims, "List the claims, oldest first.")
    command.add_argument("--state", type=word, choices=get_args(ClaimState), help="only this state")
    command.add_argument("--business-id", metavar="ID", help="only this business id")
    command.add_argument(
        "--tag",
        type=tag,
        action="append",
        metavar="NAME=VALUE",
        help="only with this tag; repeatable",
    )
    command.add_argument(
        "--since", type=moment, metavar="DATE", help="only from this time on (UTC)"
    )
    command.add_argument("--until", type=moment, metavar="DATE", help="only before this time (UTC)")
    command.add_argument(
        "--format", type=word, choices=("table", "csv", "jsonl"), help="default: table"
    )

    _add_key(_add(commands, "show", ledger.show, "Show one claim, by its key or its job's id."))

    command = _add(commands, "resolve", ledger.resolve, "Record the outcome of an open claim.")
    _add_key(command)
    outcome = command.add_mutually_exclusive_group(required=True)
    outcome.add_argument("--job", metavar="ID", help="it bought this job or run")
    outcome.add_argument(
        "--nothing-bought", action="store_true", help="the same call will then be sent as a new one"
    )
    command.add_argument("--status-url", metavar="URL", help="with --job, if that is a run")

    about = "Ask Sume about open claims and unsettled jobs. It is free."
    command = _add(commands, "reconcile", ledger.reconcile, about)
    command.add_argument("--business-id", metavar="ID", help="only this business id")
    command.add_argument(
        "--older-than",
        type=duration,
        default="1h",
        metavar="TIME",
        help="look only for claims open this long; default: 1h",
    )

    command = _add(commands, "spend", ledger.spend, "Show what each business id has spent.")
    command.add_argument("business_id", nargs="?", metavar="BUSINESS_ID", help="only this one")

    command = _add(commands, "budget", ledger.budget, "Set one business id's budget.")
    command.add_argument("business_id", metavar="BUSINESS_ID")
    command.add_argument(
        "usd", type=dollars_or_none, metavar="USD", help="such as 2.50, or none to remove it"
    )
    command.add_argument("--create", action="store_true", help="create a missing SQLite ledger")

    about = "Delete old closed claims. Their calls can then be bought again."
    command = _add(commands, "prune", ledger.prune, about)
    command.add_argument(
        "--older-than", type=duration, required=True, metavar="TIME", help="such as 30d or 12h"
    )
    command.add_argument("--dry-run", action="store_true", help="list them and delete nothing")


def _add(
    commands: Any,
    name: str,
    run: Callable[[Namespace], Report | int] | None,
    about: str,
    **options: Any,
) -> ArgumentParser:
    command: ArgumentParser = commands.add_parser(name, help=about, description=about, **options)
    command.set_defaults(run=run)
    return command


def _add_key(command: ArgumentParser) -> None:
    command.add_argument("key", nargs="?", metavar="KEY", help="the claim's idempotency key")
    command.add_argument(
        "--key", dest="key_option", metavar="KEY", help="as --key=KEY, if it starts with a dash"
    )


def demo(arguments: Namespace) -> int:
    if arguments.json:
        raise InputError("The demo has no --json output. Run it without that option.")
    try:
        require_extra("The demo", "langgraph", "langgraph", "langchain")
    except ImportError as error:
        raise InputError(str(error)) from None
    from ..demo import main

    return main()


def word(text: str) -> str:
    return tidy(text).lower()


def duration(text: str) -> timedelta:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", word(text))
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not a length of time. Write one such as 30d")
    if match[2] == "m":
        raise ArgumentTypeError(f"{text!r} could be minutes or months: write min, or count days")
    if match[2] not in _UNITS:
        raise ArgumentTypeError(f"{text!r} needs one of the units s, min, h, d or w, as in 30d")
    try:
        return timedelta(**{_UNITS[match[2]]: float(match[1])})
    except OverflowError:
        raise ArgumentTypeError(f"{text!r} is too long") from None


def moment(text: str) -> datetime:
    try:
        given = datetime.fromisoformat(tidy(text).upper())
    except ValueError:
        raise ArgumentTypeError(
            f"{text!r} is not a date or time such as 2026-11-01 or 2026-11-01T09:30+09:00"
        ) from None
    return given.replace(tzinfo=given.tzinfo or UTC)


def tag(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as tenant=acme")
    return tidy(name), tidy(value)


def dollars(text: str) -> Decimal:
    # A comma is refused: it separates thousands in some countries, and cents in others.
    match = re.fullmatch(rf"\$?\s*{_NUMBER}\s*(?:usd)?", word(text))
    micros = read_micros(match[1]) if match else None
    if micros is None:
        raise ArgumentTypeError(
            f"{text!r} is not an amount of dollars from 0 to {MAX_USD}, with no comma, such as 2.50"
        )
    return to_usd(micros)


def dollars_or_none(text: str) -> Decimal | None:
    return None if word(text) == "none" else dollars(text)
