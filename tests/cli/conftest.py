import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from towpath.cli import main

ORDER = {
    "id": "order",
    "nodes": {
        "start": {"nodeType": "START"},
        "charge": {"nodeType": "TASK", "config": {"taskType": "charge", "resultVariable": "the_receipt"}},
        "late": {
            "nodeType": "EVENT",
            "eventType": "TIMER",
            "attachedToNodeID": "charge",
            "cancelActivity": True,
            "config": {"timerDate": "2999-01-01T00:00:00Z"},
        },
        "ship": {"nodeType": "TASK", "config": {"taskType": "ship"}},
        "end": {"nodeType": "END"},
    },
    "edges": [
        {"sourceNodeID": source, "destinationNodeID": destination}
        for source, destination in [("start", "charge"), ("charge", "ship"), ("ship", "end"), ("late", "end")]
    ],
}

SHOP = """
import pathlib, time
import towpath as tp

app = tp.App("shop.db")

@app.task(retry=tp.Retry(attempts=1))
def charge(amount: int, hold: bool = False):
    with open("charges", "a") as charges:
        charges.write("x")
    print("charging", flush=True)
    while hold and not pathlib.Path("release").exists():
        time.sleep(0.01)
    return 100 // amount

@app.task
def ship():
    pass
"""


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Change to a project directory with order.json and shop.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TOWPATH_DB", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("order.json").write_text(json.dumps(ORDER))
    Path("shop.py").write_text(SHOP)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def towpath(capsys):
    return lambda *arguments: CommandResult(main(arguments), *capsys.readouterr())


@pytest.fixture
def spawn():
    processes = []

    def start(*arguments):
        # -P keeps the current directory off sys.path, as the installed script does.
        command = [sys.executable, "-P", "-m", "towpath", *arguments]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
