"""This goes when `paid/recovery.py` imports from `result`."""

from .result import read_status as read_status
