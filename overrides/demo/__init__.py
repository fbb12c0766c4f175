"""
Shows what a replay, an edit, a crash and a subagent cost, next to Sume's key recipe.

The key recipe is the idempotency key that Sume suggests: the order id and a hash of the request.
"""

from .show import main

__all__ = ["main"]
