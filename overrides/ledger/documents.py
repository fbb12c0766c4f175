"""Small JSON documents that other features keep in the ledger, each under a kind and a name."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..errors import LedgerError
from .reader import PAGE_SIZE, LedgerReader
from .records import Claim
from .store import Document, T, Transaction, index_id


class DocumentUpdate(NamedTuple):
    """The argument of a `change` function: the documents that were read, and those to write."""

    #: The store's clock.
    now: float
    found: dict[str, Document]
    #: Reads claims by key. If one of them changes before the commit, the change is run again.
    claims: Callable[[Iterable[str]], dict[str, Claim]]
    #: Writing `None` deletes a document.
    written: dict[str, Document | None]


def check_version(document: Mapping[str, Any], version: int, what: str) -> None:
    if document["version"] != version:
        raise LedgerError(
            f"The ledger holds {what} of format {document['version']!r}, and this release reads "
            f"format {version}. Nothing was sent. Upgrade sume-typed-client."
        )


class LedgerDocuments(LedgerReader):
    def update_documents(
        self, kind: str, names: Iterable[str], change: Callable[[DocumentUpdate], T]
    ) -> T:
        """Change documents atomically. `change` may be run again, even after it took effect."""

        def run(transaction: Transaction) -> T:
            found = dict(map(_unwrap, transaction.found.values()))
            update = DocumentUpdate(transaction.now, found, partial(self._claims, transaction), {})
            result = change(update)
            written = {self._document_name(kind, name): name for name in update.written}
            transaction.read(written)
            for record_name, name in written.items():
                old, value = transaction.found.get(record_name), update.written[name]
                if value is not None:
                    transaction.written[record_name] = {
                        **(old or {}),
                        "kind": kind,
                        "name": name,
                        "value": json.dumps(value),
                        "claim_keys": list(value["claim_keys"]) if "claim_keys" in value else None,
                        "updated_at": transaction.now,
                    }
                elif old is not None:
                    transaction.written[record_name] = None
            return result

        return self.store.update([self._document_name(kind, name) for name in names], run)

    def get_documents(self, kind: str, names: Iterable[str]) -> dict[str, Document]:
        return self.update_documents(kind, names, lambda update: update.found)

    def iter_documents(self, kind: str) -> Iterator[tuple[str, Document]]:
        """Yield the name and the content of each document of a kind, in no useful order."""
        for rows in self.store.pages(index_id(self.scope, "documents", kind), PAGE_SIZE):
            yield from map(_unwrap, self._own(f"document/{kind}", rows).values())

    def prune_documents(self, until: float, size: int) -> Iterator[None]:
        """
        Delete the documents that have "claim_keys" and whose claims are all gone. Keep any written
        after `until`, because its claim may be about to be made. Yield after each page.
        """

        def change(transaction: Transaction) -> None:
            keys = {
                name: record["claim_keys"]
                for name, record in transaction.found.items()
                if record["claim_keys"] is not None and record["updated_at"] < until
            }
            claims = self._claims(transaction, (key for some in keys.values() for key in some))
            transaction.written = {name: None for name in keys if not claims.keys() & keys[name]}

        for rows in self.store.pages(index_id(self.scope, "documents of claims"), size):
            yield self.store.update(list(self._own("document", rows)), change)

    def _document_name(self, kind: str, name: str) -> str:
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        return f"{self.scope}/document/{kind}/{digest}"


def _unwrap(record: Document) -> tuple[str, Document]:
    return record["name"], json.loads(record["value"])
