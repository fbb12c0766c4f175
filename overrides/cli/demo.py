"""`sume-client demo`"""

from __future__ import annotations

from argparse import Namespace

from ..errors import InputError
from ..runtime.lazy import require_extra


def demo(arguments: Namespace) -> int:
    if arguments.json:
        raise InputError("The demo has no --json output. Run it without that option.")
    try:
        require_extra("The demo", "langgraph", "langgraph", "langchain")
    except ImportError as error:
        raise InputError(str(error)) from None
    from ..demo import main

    return main()
