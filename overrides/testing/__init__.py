"""
A stand-in for Sume that counts what it is paid.

It shares no logic with the client, so that it can judge it. A request travels

    transport or server → exchange (faults) → api → submits → jobs

and `service.FakeSume` holds the controls.
"""
