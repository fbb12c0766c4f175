"""
A simulated Sume that records every charge.

It shares no logic with the client, so a bug in the client cannot hide behind the same bug here.
Tests control it through `service.FakeSume`. A paid request goes through these modules:

    transport (applies faults) → api (routes and charges) → jobs → views (the reply)
"""
