"""`sume-client live`: tests the client's assumptions against the real service."""

from .command import live

__all__ = ["live"]
