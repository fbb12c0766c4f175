"""How the cost of a key grows with the body."""

from sume_client.overrides.paid.prepare import request_digest
from sume_client.overrides.runtime.call import Call, Operation
from sume_client.overrides.runtime.encoding import encode
from tests.benchmarks.rounds import interleave, seconds_each, show

SIZES = {"1 KB": 1_000, "100 KB": 100_000, "1 MB": 1_000_000}


def measure():
    def keying(size):
        shot = {"prompt": 'A "cup" at dawn, ' * 4, "seconds": 2.5}  # about 100 bytes
        call = Call(Operation("POST", "/v1/a"), body={"shots": [shot] * (size // 100)})
        return seconds_each(lambda: request_digest(encode(call), "a", "0"), 1_000_000 // size)

    wall = interleave({name: keying(size) for name, size in SIZES.items()}, 7)
    each = [wall[name] / size / (wall["1 KB"] / 1_000) for name, size in SIZES.items()]
    figure = f"{', '.join(f'{ratio:.2f}' for ratio in each)} ({wall['1 KB'] * 1e6:.0f} µs for 1 KB)"
    return [("Time a byte to make the key of a 1 KB, 100 KB and 1 MB body", figure, "Linear")]


if __name__ == "__main__":
    show(measure())
