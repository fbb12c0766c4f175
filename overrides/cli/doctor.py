"""`sume-client doctor`: checks the set-up for paid calls. It buys and creates nothing."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from typing import Literal, TypeAlias

from sume_client import _snapshot

from ..errors import AuthenticationError, SumeError
from ..ledger.store import VERSION
from ..transport.settings import read_api_key
from . import target
from .output import Report, count, explain, table

Status: TypeAlias = Literal["ok", "warning", "failed", "skipped"]
Finding: TypeAlias = tuple[Status, str]

#: Client options for the checks that do not use the ledger, so a broken one cannot fail them.
_WITH_MEMORY_LEDGER = {"ledger": "memory://", "namespace": None, "max_retries": 1}


def doctor(arguments: Namespace) -> Report:
    found: dict[str, Finding] = {}

    def check(name: str, run: Callable[[Namespace], Finding], needs: tuple[str, ...] = ()) -> None:
        """Run a check, or skip it if one that it `needs` is not `ok`."""
        unmet = [other for other in needs if found[other][0] != "ok"]
        try:
            found[name] = ("skipped", f"See {' and '.join(unmet)}.") if unmet else run(arguments)
        except SumeError as error:
            found[name] = "failed", explain(error)

    check("base_url", _base_url)
    check("api_key", _api_key)
    check("access", _access, needs=("base_url", "api_key"))
    check("ledger", _ledger)
    check("durability", _durability, needs=("ledger",))
    check("open_claims", _open_claims, needs=("ledger",))
    check("snapshot", _document)
    ok = all(status != "failed" for status, _ in found.values())
    checks = [{"name": name, "status": status, "detail": d} for name, (status, d) in found.items()]
    snapshot = {
        "title": _snapshot.TITLE,
        "version": _snapshot.VERSION,
        "sha256": _snapshot.SHA256,
        "reconstruction": _snapshot.RECONSTRUCTION,
        "source": _snapshot.SOURCE,
    }
    lines = table((status, name, detail) for name, (status, detail) in found.items())
    return Report({"ok": ok, "checks": checks, "snapshot": snapshot}, lines, ok)


def _base_url(arguments: Namespace) -> Finding:
    with target.connect(arguments, target.NO_KEY, **_WITH_MEMORY_LEDGER) as sume:
        try:
            answers = isinstance(sume.request("GET", "/v1/health"), dict)
        except AuthenticationError as error:
            answers = error.code is not None  # Sume's own refusal shows that it is there
        except SumeError as error:
            return "failed", f"{sume.base_url}: {explain(error)}"
    if not answers:
        return "failed", f"{sume.base_url} does not answer as Sume does. Check it and any proxy."
    return "ok", f"{sume.base_url} answers."


def _api_key(arguments: Namespace) -> Finding:
    read_api_key(target.api_key("a paid call needs it"))
    return "ok", "SUME_API_KEY is set."


def _access(arguments: Namespace) -> Finding:
    key = target.api_key("this check sends it")
    with target.connect(arguments, key, **_WITH_MEMORY_LEDGER) as sume:
        jobs = target.list_jobs(sume)
    if jobs is None:
        return "failed", "GET /v1/jobs gave no list of jobs. Check the base URL and any proxy."
    return "ok", "Sume accepts the key."


def _ledger(arguments: Namespace) -> Finding:
    with closing(target.store(arguments)) as store:
        if path := target.missing_file(store):
            return "warning", (
                f"There is no ledger at {path}. The first paid call creates it. If calls have "
                "been made, check --ledger or SUME_LEDGER_URL."
            )
        version, location = store.stored_version(), store.check_writing()
    detail = f"This worker can write to {location} in {store.label}."
    if version is None:
        detail += " There is no ledger there yet. The first paid call creates it."
    return "ok", detail


def _durability(arguments: Namespace) -> Finding:
    with closing(target.store(arguments)) as store:
        weaknesses = store.weaknesses()
    if not weaknesses:
        return "ok", "The store is set up to keep its records through a crash."
    has_failed = any(status == "failed" for status, _ in weaknesses)
    return "failed" if has_failed else "warning", " ".join(detail for _, detail in weaknesses)


def _open_claims(arguments: Namespace) -> Finding:
    with closing(target.store(arguments)) as store:
        version = store.stored_version()
    if version and version < VERSION:
        return "warning", f"They were not counted. {target.needs_upgrade(store, version)}"
    # With a namespace, a wrong key must not fail this check too.
    key = target.NO_KEY if target.namespace(arguments) else target.records_key(arguments)
    with target.connect(arguments, key) as sume, target.leaving_ledger_as_it_is(sume):
        session = sume._session
        counting = session.use_ledger(lambda ledger: ledger.count_claims())
        still_open, total = session.runner.run(counting)
    if still_open:
        return "warning", (
            f"{still_open:,} of {count(total, 'claim')}. Run `sume-client ledger reconcile`, "
            "then `sume-client ledger list --state open`."
        )
    return "ok", f"None of {count(total, 'claim')}."


def _document(arguments: Namespace) -> Finding:
    name = f"{_snapshot.TITLE} {_snapshot.VERSION}, SHA-256 {_snapshot.SHA256[:12]}"
    if _snapshot.RECONSTRUCTION:
        return (
            "warning",
            f"{name}. It is not Sume's own document. `nox -s regenerate` fetches that.",
        )
    return "ok", f"{name}, from {_snapshot.SOURCE}."
