"""Scenarios G1 to G24, played by one harness against this client and its rivals."""

import re
import tempfile
from importlib.util import find_spec

from tests.scenarios.graph.contenders import CONTENDERS
from tests.scenarios.graph.scenarios import SCENARIOS, play

NOT_RUN = "n/a"
LEGEND = (
    "Each cell is the number of charges; wrong ones are bold. `!`: the run ended in an exception. "
    "A count that is too low means that an old result came back. "
    f"{NOT_RUN}: the contender has no budget or approval as it is wired here. "
    "Every graph is a sync `StateGraph` with SQLite checkpoints, and no client resends by itself. "
    "The cap is the host's setting and no tool argument, so Mycelium cannot see it change in G3b."
)


def cell(scenario, contender):
    if not scenario.suits(contender):
        return NOT_RUN
    with tempfile.TemporaryDirectory() as folder:
        outcome = play(scenario, contender, folder)
    return f"{len(outcome.charges)}{'!' if outcome.error else ''}"


def score(cells):
    """A scenario with two parts is right if both are."""
    verdicts = {}
    for name, text in cells.items():
        if text != NOT_RUN:
            whole = re.match(r"G\d+", name)[0]
            verdicts[whole] = verdicts.get(whole, True) and text == str(SCENARIOS[name].right)
    return f"{sum(verdicts.values())} of {len(verdicts)}"


def table(columns):
    rows = [["#", "What happens", "Right", *columns], ["---"] * (3 + len(columns))]
    for name, scenario in SCENARIOS.items():
        right = str(scenario.right)
        cells = [column[name] for column in columns.values()]
        marked = [text if text in (right, NOT_RUN) else f"**{text}**" for text in cells]
        rows.append([name, scenario.title, right, *marked])
    rows.append(["", "Scenarios right", "", *map(score, columns.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def measure() -> list[tuple[str, str, str]]:
    present = [name for name in CONTENDERS if "Mycelium" not in name or find_spec("mycelium")]
    columns = {
        contender: {name: cell(scenario, contender) for name, scenario in SCENARIOS.items()}
        for contender in present
    }
    print(f"{table(columns)}\n\n{LEGEND}\n")
    return [
        (
            f"Scenarios G1 to G24 right: {name}",
            score(columns[name]) if name in columns else "not run: install mycelium-runtime",
            "all" if name == "This client" else "",
        )
        for name in CONTENDERS
    ]


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
