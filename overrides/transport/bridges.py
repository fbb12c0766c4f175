"""Either runner takes either kind of transport. This goes when `Session` holds `Runners`."""

from .runner import AnyTransport


def Awaited(transport: AnyTransport) -> AnyTransport:
    return transport


Blocking = Awaited
