"""These names have moved to `store.py`."""

from .store import END, Document, accounts_of, index_id, scope_of, time_prefix

__all__ = ["END", "Document", "accounts_of", "index_id", "scope_of", "time_prefix"]
