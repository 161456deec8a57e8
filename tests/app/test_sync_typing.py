"""The blocking API mirrors the async API, both at run time and for type checkers."""

import inspect
import re
import subprocess
import sys

import pytest

import towpath as tp
from towpath.testing import Simulation

SAMPLE = """
import sqlite3
from typing import assert_type

import towpath as tp
from towpath.testing import Observation, Simulation

app = tp.App("memory://")


@app.sync.task("double")
def double(number: int) -> int:
    return number * 2


assert_type(double(1), int)
assert_type(app.sync.start("order", {"total": 1}, id="a").result(timeout=1), tp.WorkflowInstance)
assert_type(app.sync.run("a").id, str)
assert_type(app.sync.send("paid", key=1, transaction=sqlite3.connect(":memory:")), tp.Sent)
assert_type(app.sync.outbox.resend("crm"), int)
assert_type(app.sync.jobs.lease("double"), list[tp.LeasedJob])
assert_type(app.sync.overview.tokens_at("order"), dict[str, int])
app.sync.strat("order")  # error
app.sync.start(1)  # error
app.sync.start("order", identifier="a")  # error
app.sync.start("order").reslt()  # error
app.sync.run("a").cancel(1)  # error
app.sync.outbox.discard()  # error
app.sync.jobs.lease("double", most="1")  # error
app.sync.overview.lag()  # error

with Simulation(app) as simulation:
    assert_type(simulation.complete("charge", nth=1), Observation)
    assert_type(simulation.now, str)
    simulation.compete("charge")  # error
    simulation.complete("charge", nth="1")  # error
"""
CHECKER_ARGUMENTS = {
    # mypy shares the project's cache, which `make lint` has filled.
    "mypy": ["--python-executable", sys.executable],
    "pyright": ["--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKER_ARGUMENTS)
def test_type_checker_reports_exactly_the_wrong_calls(checker, tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # This disables pyright's online version check.
    path = tmp_path / "sample.py"
    path.write_text(SAMPLE)
    command = [sys.executable, "-m", checker, *CHECKER_ARGUMENTS[checker], path]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    reported_lines = {int(line) for line in re.findall(r"sample\.py:(\d+):.* error:", process.stdout)}
    expected_lines = {number for number, line in enumerate(SAMPLE.splitlines(), 1) if line.endswith("# error")}
    assert reported_lines == expected_lines, process.stdout + process.stderr


def describe_parameters(method):
    return [(item.name, item.kind, item.default) for item in inspect.signature(method).parameters.values()]


def test_every_public_coroutine_method_has_a_blocking_form():
    app, simulation = tp.App("memory://"), Simulation()
    with simulation as blocking_simulation:
        pairs = [(app, app.sync), (app.run("a"), app.sync.run("a")), (simulation, blocking_simulation)]
    pairs += [(getattr(app, name), getattr(app.sync, name)) for name in ("outbox", "jobs", "overview")]
    for target, blocking in pairs:
        names = [name for name, _ in inspect.getmembers(type(target), inspect.iscoroutinefunction) if name[0] != "_"]
        assert names and not hasattr(blocking, "__getattr__")
        for name in names:
            method, original = getattr(blocking, name), getattr(target, name)
            assert not inspect.iscoroutinefunction(method) and (method.__doc__ or not original.__doc__), name
            assert describe_parameters(method) == describe_parameters(original), name
