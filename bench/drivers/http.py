"""Starts over HTTP: wrk against `towpath serve`, on the same machine."""

import asyncio
import os
import re
import secrets
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import towpath as tp
from bench.drivers.databases import create_sqlite_file
from bench.drivers.protocol import Load, Result, check, serve

DEFINITION = {
    "id": "order",
    "nodes": {
        "start": {"nodeType": "START"},
        "charge": {"nodeType": "TASK", "config": {"taskType": "charge"}},
        "end": {"nodeType": "END"},
    },
    "edges": [
        {"sourceNodeID": "start", "destinationNodeID": "charge"},
        {"sourceNodeID": "charge", "destinationNodeID": "end"},
    ],
}
SCRIPT = """
wrk.method = "POST"
wrk.body = '{"definitionID": "order", "context": {"amount": 120}}'
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer " .. os.getenv("TOWPATH_TOKEN")

function done(summary)
    local e = summary.errors
    print("totals", summary.requests, summary.duration, e.connect + e.read + e.write + e.status)
end
"""


def run(load: Load) -> Result:
    environment = os.environ | {"TOWPATH_TOKEN": secrets.token_hex(16)}
    with create_sqlite_file() as path:
        asyncio.run(_deploy(path))
        (script := Path(path).with_name("start.lua")).write_text(SCRIPT)
        command = [sys.executable, "-m", "towpath", "serve", "--db", path, "--port", "0"]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
            try:
                line = server.stderr.readline()
                if not (url := re.search(r"http://[\d.:]+", line)):
                    raise RuntimeError(f"the server did not start: {line}")
                wrk = ["wrk", "-t1", f"-c{load.in_flight}", f"-d{max(1, round(load.round_s))}s", "-s", script]
                rounds = [_run_round([*wrk, f"{url[0]}/api/v1/instances"], environment) for _ in range(load.rounds)]
            finally:
                server.kill()  # Acknowledged starts must survive SIGKILL.
        acknowledged, stored = sum(count for count, _ in rounds), _count_stored_instances(path)
    # wrk leaves a round without waiting for the responses in flight.
    check(
        f"{stored} stored of {acknowledged} acknowledged",
        0 <= stored - acknowledged <= load.in_flight * load.rounds,
        True,
    )
    return Result(max(count / seconds for count, seconds in rounds))


def _run_round(command: list, environment: dict[str, str]) -> tuple[int, float]:
    output = subprocess.check_output(command, env=environment, text=True)
    count, duration_us, errors = map(int, output.rpartition("totals")[2].split())
    check("failed requests", errors, 0)
    return count, duration_us / 1e6


async def _deploy(path: str) -> None:
    async with tp.App(path, work=False) as app:
        await app.deploy(DEFINITION)


def _count_stored_instances(path: str) -> int:
    """The instances that have their job."""
    with closing(sqlite3.connect(path)) as db:
        query = "SELECT count(*) FROM towpath_instances i JOIN towpath_jobs j ON j.instance_id = i.id"
        return db.execute(query).fetchone()[0]


if __name__ == "__main__":
    serve("Towpath", run)
