"""
Shows what a replay, a redelivery, an edit and a crash cost, next to Sume's key recipe.

The key recipe is the idempotency key that Sume suggests: the order id and a hash of the request.
"""

from .show import main

__all__ = ["main"]
