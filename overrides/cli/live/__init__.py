"""`sume-client live`: first contact, which tests what the client assumes about Sume."""

from .command import live

__all__ = ["live"]
