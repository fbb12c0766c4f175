"""Shows what a replay, a redelivery, an edit and a crash cost, next to Sume's key recipe."""

from .show import main

__all__ = ["main"]
