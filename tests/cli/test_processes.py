import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from towpath.cli.process import DUPLICATE_SIGNAL_INTERVAL_S

BLOCKING_CONTEXT = '{"amount": 4, "hold": true}'
DATA_SUFFIXES = (".sql", ".html", ".css", ".js")
REPOSITORY = Path(__file__).parents[2]


def send_signal_during_job(process, number):
    assert process.stdout.readline() == "charging\n"
    process.send_signal(number)
    return next(line for line in process.stderr if "stopping" in line)


@pytest.fixture
def worker(towpath, spawn):
    towpath("deploy", "order.json")
    towpath("start", "order", "--id", "o1", "--context", BLOCKING_CONTEXT)
    return spawn("worker", "shop:app", "--db", "towpath.db", "--concurrency", "2")


def test_worker_finishes_running_job_on_sigterm(towpath, worker):
    send_signal_during_job(worker, signal.SIGTERM)
    Path("release").touch()
    assert worker.wait(20) == 0
    assert towpath("show", "o1", "--json").json["context"]["the_receipt"] == 25


def test_duplicate_signal_counts_once():
    code = """
import asyncio, signal
from towpath.cli.process import handle_stop_signals

async def wait():
    with handle_stop_signals() as requested:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        return await requested

print(asyncio.run(wait()))
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) == signal.SIGTERM


def test_second_signal_exits_worker_immediately(worker):
    send_signal_during_job(worker, signal.SIGINT)
    time.sleep(DUPLICATE_SIGNAL_INTERVAL_S * 1.5)
    worker.send_signal(signal.SIGINT)
    assert worker.wait(20) == 130


def test_interrupted_run_resumes_by_id(towpath, spawn):
    command = ("run", "order.json", "--handlers", "shop.py", "--context", BLOCKING_CONTEXT)
    process = spawn(*command)
    id = send_signal_during_job(process, signal.SIGINT).split()[-1]
    Path("release").touch()
    assert process.wait(20) == 130
    assert towpath(*command, "--id", id, "--json").json["state"] == "SUCCEEDED"
    assert Path("charges").read_text() == "x"


def test_broken_pipe_prints_no_error(spawn):
    process = spawn("schema")
    process.stdout.close()
    assert (process.stderr.read(), process.wait(20)) == ("", 1)


def test_validate_does_not_import_runtime():
    code = "import sys, towpath.cli as cli; assert cli.main(['validate', 'order.json']) == 0; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "rich", "sqlite3", "yaml", "towpath.app", "towpath.core", "towpath.formats.bpmn"} & set(
        loaded
    )


def test_wheel_contains_every_data_file(project):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", project], cwd=REPOSITORY, check=True
    )
    source = REPOSITORY / "src"
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.suffix in DATA_SUFFIXES}
    assert expected
    expected |= {"towpath/py.typed", "towpath/demo/order.yaml"}
    with zipfile.ZipFile(next(project.glob("*.whl"))) as wheel:
        assert expected <= set(wheel.namelist())
