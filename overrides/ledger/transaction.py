"""These names have moved to `store.py`."""

from .store import NoRoomError, Totals, Transaction

__all__ = ["NoRoomError", "Totals", "Transaction"]
