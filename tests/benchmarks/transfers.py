"""The memory that a large upload or download adds, each measured in its own process."""

import tempfile
from pathlib import Path

from sume_client.testing import FakeSume
from tests.benchmarks.rounds import show
from tests.support.orders import output, start

GIGABYTE = 10**9
#: Linux only. `ru_maxrss` cannot be used, because a child process inherits it.
_SCRIPT = """
    def peak():
        status = open("/proc/self/status").read()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    artifact = video(sume).wait().output
    before = peak()
    {transfer}
    print(peak() - before)
"""


def measure():
    fake = FakeSume(artifact_bytes=GIGABYTE)
    with tempfile.TemporaryDirectory() as folder, fake.serve() as url:
        path = Path(folder, "large.mp4")
        options = {"api_key": fake.api_key, "base_url": url, "ledger": "memory://"}

        def added(transfer):
            script = _SCRIPT.format(transfer=transfer)
            sizes = [int(output(start(script, each, **options))) for each in ("sync", "async")]
            return "{:.0f} MB sync, {:.0f} MB async".format(*(size / 1e6 for size in sizes))

        download = added(f"sume.download(artifact, {folder!r}, name={path.name!r})")
        upload = added(f"sume.upload({str(path)!r})")
        assert [path.stat().st_size] * 2 == [up.size_bytes for up in fake.uploads] == [GIGABYTE] * 2
    return [
        ("Peak memory that a 1 GB upload adds", upload, "Under 50 MB"),
        ("Peak memory that a 1 GB download adds", download, "Under 50 MB"),
    ]


if __name__ == "__main__":
    show(measure())
