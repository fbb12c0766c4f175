"""The G, R and E scenarios, played by one harness against this client and its rivals."""

import re
import tempfile
from importlib.util import find_spec

from tests.scenarios.graph.contenders import CONTENDERS
from tests.scenarios.graph.edits import EDITS
from tests.scenarios.graph.harness import play
from tests.scenarios.graph.replays import REPLAYS
from tests.scenarios.graph.scenarios import SCENARIOS

TABLES = {
    "G1 to G24 (the model repeats its words)": SCENARIOS,
    "R1 to R15 (the model rewords)": REPLAYS,
    "E1 to E11 (somebody wants something else)": EDITS,
}
NOT_RUN = "n/a"
LEGEND = (
    "Each cell is the number of charges; wrong ones are bold. `!`: the run ended in an exception. "
    "`?`: the count is right, but the model got a wrong result or none. "
    "A count that is too low means that an old result came back or a call was refused. "
    f"{NOT_RUN}: the contender has no budget or approval as it is wired here. "
    "A scenario with variants is right if all of them are. "
    "Every graph is a sync `StateGraph` with SQLite checkpoints, and no client resends by itself. "
    "The cap is a setting and not a tool argument, so Mycelium cannot see it change in G3b."
)


def cell(scenario, contender):
    if not scenario.suits(contender):
        return NOT_RUN
    with tempfile.TemporaryDirectory() as folder:
        outcome = play(scenario, contender, folder)
    count = len(outcome.charges)
    if outcome.error:
        return f"{count}!"
    return f"{count}?" if count == scenario.right and outcome.wrong_results else str(count)


def score(scenarios, cells):
    is_right = {}
    for name, text in cells.items():
        if text != NOT_RUN:
            whole = re.match(r"[A-Z]\d+", name)[0]
            is_right[whole] = is_right.get(whole, True) and text == str(scenarios[name].right)
    return f"{sum(is_right.values())} of {len(is_right)}"


def table(scenarios, columns):
    rows = [["#", "What happens", "Right", *columns], ["---"] * (3 + len(columns))]
    for name, scenario in scenarios.items():
        right = str(scenario.right)
        cells = [column[name] for column in columns.values()]
        marked = [text if text in (right, NOT_RUN) else f"**{text}**" for text in cells]
        rows.append([name, scenario.title, right, *marked])
    rows.append(["", "Scenarios right", "", *(score(scenarios, c) for c in columns.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def measure() -> list[tuple[str, str, str]]:
    present = [name for name in CONTENDERS if "Mycelium" not in name or find_spec("mycelium")]
    figures = []
    for title, scenarios in TABLES.items():
        columns = {
            contender: {name: cell(scenario, contender) for name, scenario in scenarios.items()}
            for contender in present
        }
        print(f"{title}\n\n{table(scenarios, columns)}\n", flush=True)
        for name in CONTENDERS:
            figure = "not run: install mycelium-runtime"
            if name in columns:
                figure = score(scenarios, columns[name])
            figures.append((f"{title}: {name}", figure, "all" if name == "This client" else ""))
    print(f"{LEGEND}\n")
    return figures


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
