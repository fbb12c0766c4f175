"""
Imported by the process that workers fork from, so that hundreds of workers start quickly.

The client imports much of its code on first use, so this makes one call of each kind.
"""

import gc
import importlib
from contextlib import suppress

from sume_client.testing import FakeSume
from tests.chaos.plan import PRICES, Intent, Settings
from tests.chaos.stores import STORES
from tests.chaos.worker import Deployment

for name in "httpcore", "encodings.idna", *(f"sume_client.overrides.ledger.{s}" for s in STORES):
    with suppress(ImportError):  # A store's driver is optional.
        importlib.import_module(name)

fake = FakeSume()
deployment = Deployment(fake.base_url, [fake.api_key], "memory://", {}, Settings(without="budget"))
with deployment.client(transport=fake.transport) as sume:
    for model in None, *PRICES:
        deployment.call(sume, Intent(0, model), 0)[1].wait()

gc.freeze()  # Otherwise each worker's garbage collector would copy all of this memory.
