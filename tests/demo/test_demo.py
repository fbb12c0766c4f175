import re

from sume_client.overrides.demo import main, show


def figures(output, title):
    return re.search(rf"^{re.escape(title)} +(.*)$", output, re.MULTILINE)[1].split()


def test_the_demo_counts_both_sides(capsys, monkeypatch, tmp_path):
    """It prints each step's charges, ignores `SUME_*` and leaves no ledger behind."""
    for name in ("SUME_API_KEY", "SUME_API_BASE_URL", "SUME_LEDGER_URL"):
        monkeypatch.setenv(name, "not usable")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert main() == 0
    output = capsys.readouterr().out
    assert "simulated" in output and "budget has no room" in output
    assert figures(output, "Replay from before the model") == ["0", "0", "1"]
    assert figures(output, "Lost reply, and the node is retried") == ["1", "1", "2"]
    assert figures(output, "Charges") == ["4", "4", "8"]
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_count_fails_the_demo(capsys, monkeypatch):
    """With a budget that does not stop the last fork, it names that step and returns 1."""
    monkeypatch.setattr(show, "BUDGET_USD", 100)
    assert main() == 1
    assert "wrong for: Fork past" in capsys.readouterr().err
