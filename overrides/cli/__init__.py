"""`sume-client`, the operators' command. `parser.py` names the function behind each command."""

from .run import main

__all__ = ["main"]
