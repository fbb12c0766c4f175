"""Moved to `records`."""

from .records import first_key as first_key
