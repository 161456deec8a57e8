from pathlib import Path

import pytest

COMMANDS = [
    ("start", "order", "--context"),
    ("run", "order.json", "--context"),
    ("retry", "i", "--context"),
    ("submit", "i", "--context"),
    ("act", "i", "approve", "--data"),
    ("send", "paid", "--payload"),
    ("signal", "go", "--payload"),
    ("simulate",),
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_oversized_yaml_is_rejected_before_it_is_parsed(towpath, command):
    Path("large.yaml").write_text("]" * 8_000_001)
    outcome = towpath(*command, "large.yaml")
    assert outcome.status == 1 and "large.yaml: larger than the limit of 8,000,000 bytes" in outcome.err


def test_limit_of_the_app_applies_to_a_context_file(towpath):
    Path("large_limits.py").write_text("import towpath as tp\napp = tp.App(limits=tp.Limits(value_bytes=9_000_000))")
    Path("large.yaml").write_text("text: " + "x" * 8_100_000)
    towpath("deploy", "order.json")
    assert towpath("start", "order", "--id", "i", "--app", "large_limits", "--context", "large.yaml").status == 0
