import runpy
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from towpath.testing import Simulation

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TOWPATH_DB", raising=False)


@pytest.fixture
def simulate_example():
    """Returns a context manager that runs an example's handlers and definitions in a `Simulation`."""

    @contextmanager
    def simulate(name):
        with Simulation(runpy.run_path(str(EXAMPLES / name / "handlers.py"))["app"]) as sim:
            for definition in sorted((EXAMPLES / name).glob("*.yaml")):
                sim.deploy(definition)
            yield sim

    return simulate


@pytest.fixture
def run_main():
    """Returns a function that runs an example's main.py and returns its output lines."""

    def run(name):
        command = [sys.executable, "-B", EXAMPLES / name / "main.py"]
        process = subprocess.run(command, capture_output=True, text=True, timeout=150)
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout.splitlines()

    return run
