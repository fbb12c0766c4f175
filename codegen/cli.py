"""The command line. Only the drift report goes to standard output."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from codegen import document
from codegen.errors import CodegenError, Unreachable
from codegen.pipeline import Tree, generate_only, progress, regenerate

_MAX_FILES_LISTED = 20


def main(argv: Sequence[str] | None = None, tree: Tree | None = None) -> int:
    parser, tree = _parser(), tree or Tree()
    options = parser.parse_args(argv)
    if options.normalized and options.remove:
        parser.error("--remove cannot be used with --normalized; use it with --offline")
    try:
        source = _choose_source(options)
        if options.normalized:
            outcome = generate_only(tree, check=options.check)
        else:
            outcome = regenerate(tree, source, remove=options.remove, check=options.check)
    except CodegenError as error:
        _log(f"error: {error} Nothing was changed.")
        return 1

    _write_report(outcome.report, options.report)
    if source is None and not (options.offline or options.normalized):
        _log("WARNING: this client is from the snapshot, NOT from Sume's live document.")
    if options.check and outcome.changed:
        _log(f"error: {len(outcome.changed)} files are out of date. Run again without --check.")
        _log("\n".join(f"  {name}" for name in outcome.changed[:_MAX_FILES_LISTED]))
        return 1
    progress(f"Changed {len(outcome.changed)} files" if outcome.changed else "Already up to date")
    return 0


def _choose_source(options: argparse.Namespace) -> document.Source | None:
    if options.offline or options.normalized:
        return None
    progress("Fetching the document")
    if options.spec is not None:
        return document.read(options.spec)
    try:
        return document.read(document.live_url())
    except Unreachable as error:
        rule = "!" * 78
        _log(f"{rule}\nWARNING: {error}\nUsing the committed snapshot instead.\n{rule}")
        return None


def _write_report(report: str, path: Path | None) -> None:
    if path:
        try:
            path.write_bytes(report.encode())
            return
        except OSError as error:
            # The old snapshot is gone by now, so this report cannot be made again.
            _log(f"WARNING: cannot write {path}: {error.strerror}. Here is the report.")
    # Bytes, because the report can hold any character and a Windows pipe is not UTF-8.
    sys.stdout.buffer.write(report.encode())
    sys.stdout.flush()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nox -s regenerate --",
        description="Generate sume_client/ from Sume's live OpenAPI document, or from the "
        "snapshot if its host cannot be reached. SUME_OPENAPI_URL replaces the live URL.",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--spec", metavar="PATH_OR_URL", help="use this JSON or YAML document")
    where.add_argument("--offline", action="store_true", help="use the committed snapshot")
    where.add_argument(
        "--normalized",
        action="store_true",
        help="run only the generating step, on codegen/openapi.normalized.json as it is",
    )
    parser.add_argument(
        "--remove",
        metavar="NAME",
        nargs="+",
        action="extend",
        default=[],
        help="stop keeping what the drift report lists as kept; * matches any text",
    )
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if anything would change"
    )
    parser.add_argument(
        "--report", metavar="FILE", type=Path, help="save the drift report, instead of printing it"
    )
    return parser


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
