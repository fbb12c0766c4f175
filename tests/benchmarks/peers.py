"""CPU for one call, and cold start time, compared with httpx and two other SDKs."""

import itertools
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from tests.benchmarks import stub
from tests.benchmarks.rounds import interleave, seconds_each, show
from tests.codegen.corpus import SHARED, generate_large_client
from tests.support.environments import ROOT, environment

#: Each defines `call(text)`, which makes one POST to `url` and reads its reply.
PROGRAMS = {
    "httpx": """
import httpx
client = httpx.Client(base_url=url, headers={"Authorization": "Bearer key"})
def call(text):
    body = {"instruction": text, "generation_spend_cap_usd": 2}
    client.post("/v1/agent/completions", json=body).raise_for_status().json()
""",
    "ours": """
from sume_client import Sume
sume = Sume(api_key="key", base_url=url, ledger=ledger)
def call(text):
    sume.agent.completions.create(instruction=text, generation_spend_cap_usd=2, business_id="a")
""",
    "sume-client": """
import sume_client
client = sume_client.SyncClient(base_url=url, api_key="key")
def call(text):
    client.submit("kling-4", {"prompt": text})
""",
    "openai": """
import openai
client = openai.OpenAI(base_url=url, api_key="key")
def call(text):
    client.images.generate(prompt=text)
""",
}
PROCESSES = 3
_HEAD = "import os, sys, time\nurl, ledger = sys.argv[1:]\n"
_ONCE = "call(os.urandom(8).hex())"
_ON_REQUEST = """
for _ in sys.stdin:
    texts = [os.urandom(8).hex() for _ in range(200)]
    began = time.process_time()
    for text in texts:
        call(text)
    print((time.process_time() - began) / len(texts), flush=True)
"""


def measure():
    with tempfile.TemporaryDirectory() as scratch, stub.serving() as url:
        folder = Path(scratch)
        # httpx runs in our environment. With click or rich installed, it would import them and
        # look slower than it is.
        ours = environment(folder / "ours", ROOT)
        pythons = {
            "httpx": ours,
            "ours": ours,
            "sume-client": environment(folder / "sume-client", "sume-client==0.1.1"),
            "openai": environment(folder / "openai", "openai"),
        }
        return _cpu(pythons, url) + _cold_start(pythons, url, folder)


def _command(python, name, ending, url, ledger):
    return [python, "-I", "-c", _HEAD + PROGRAMS[name] + ending, url, ledger]


def _cpu(pythons, url):
    def ask(worker):
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    # One process can be slow for its whole life, so each contender has several.
    with ExitStack() as stack:
        contenders = {}
        for name, number in itertools.product(pythons, range(PROCESSES)):
            command = _command(pythons[name], name, _ON_REQUEST, url, "memory://")
            worker = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
            contenders[name, number] = partial(ask, stack.enter_context(worker))
        each = interleave(contenders, 25)
    cpu = {name: median(each[name, number] for number in range(PROCESSES)) for name in pythons}
    what = "CPU for one guarded Agent Completion, memory ledger"
    return [(what, _compare(cpu, "ours", f"{cpu['httpx'] * 1e6:.0f} µs"), "1.25 or less")]


def _cold_start(pythons, url, folder):
    def start(python, name):
        command = _command(python, name, _ONCE, url, f"sqlite:///{folder}/ledger.db")
        return seconds_each(partial(subprocess.run, command, check=True), 1)

    contenders = {name: start(python, name) for name, python in pythons.items()}
    if SHARED.exists():
        large = environment(folder / "large", generate_large_client(folder / "source"))
        contenders["large"] = start(large, "ours")
    wall = interleave(contenders, 150)
    what = "Cold import, construct and first call, SQLite ledger"
    rows = [(what, _compare(wall, "ours", f"{wall['httpx'] * 1e3:.0f} ms"), "1.35 or less")]
    if "large" in wall:
        figure = f"{wall['large'] / wall['httpx']:.2f} times httpx"
        rows.append(("The same, with over 560 paths generated", figure, "1.35 or less"))
    else:
        print("The public OpenAPI documents are missing: no large client.", file=sys.stderr)
    return rows


def _compare(figures, ours, base):
    ratio = {name: figure / figures["httpx"] for name, figure in figures.items()}
    others = ", ".join(f"`{name}` {ratio[name]:.2f}" for name in ("sume-client", "openai"))
    return f"{ratio[ours]:.2f} times httpx's {base}; {others}"


if __name__ == "__main__":
    show(measure())
