"""An agent that is replayed, forked and cut off, with and without the guard."""

from .show import main

__all__ = ["main"]
