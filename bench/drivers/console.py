"""`instancesN` times each console page on N instances, and reports the slowest page's median.

Ten real instances are multiplied with SQL: four have ended, two wait at a user task, two for a worker, one for a timer,
and one has an incident.
"""

import asyncio
import contextlib
import statistics
import time

import httpx

import towpath as tp
from bench.drivers import databases
from bench.drivers.protocol import Load, Result, check, serve
from tests.support.flows import build_event, build_sequence, build_task
from tests.support.rows import Rows

_TOKEN = "a-token-for-the-bench"
_KINDS = ["done"] * 4 + ["review"] * 2 + ["remote"] * 2 + ["sleep", "broken"]
SEED_COUNT = len(_KINDS)
_PAGES = [
    "/",
    "/definitions/broken",
    "/stuck",
    "/stuck/incidents?definition=broken&node=a&code=BROKEN",
    "/stuck/messages",
    "/stuck/events",
    "/instances",
    "/instances?state=WAITING",
    "/instances?definition=done",
    "/instances?incidents=on",
    "/instances/seed9",
    "/inbox",
    "/inbox?as=manager",
]


async def start_seeds(url: str) -> None:
    app = tp.App(url)

    @app.task
    async def work(kind: str) -> None:
        if kind == "broken":
            raise tp.TaskError("BROKEN")

    review = build_sequence("review", a={"nodeType": "STATE", "config": {"assignee": "manager"}})
    review["edges"][1]["action"] = "approve"
    nodes = {
        "done": build_task(),
        "broken": build_task(),
        "remote": build_task("remote"),
        "sleep": build_event("TIMER", timerDuration="P1D"),
    }
    async with app:
        for definition in review, *(build_sequence(id, a=node) for id, node in nodes.items()):
            await app.deploy(definition)
        for number, kind in enumerate(_KINDS):
            run = await app.start(kind, {"kind": kind}, id=f"seed{number}")
            if kind in ("done", "broken"):
                with contextlib.suppress(tp.RunBlocked):
                    await run.result(60)


def duplicate_rows(rows: Rows, times: int) -> None:
    """Each copy is a second older than the one before."""
    for table in "instances", "history", "jobs", "waits", "timers", "incidents", "waiting_nodes":
        if rows.is_postgres:
            names = rows("SELECT column_name FROM information_schema.columns WHERE table_name = ?", table)
        else:
            names = rows("SELECT name FROM pragma_table_info(?)", f"towpath_{table}")
        values = {}
        for (name,) in names:
            if name in ("id", "instance_id"):
                values[name] = f"CAST(10000000 + n AS text) || {name}"
            else:
                values[name] = f"{name} - 1000 * n" if name.endswith("_ms") and name != "due_ms" else name
        rows(
            "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n + 1 < ?), "
            f"seeds AS MATERIALIZED (SELECT * FROM tp.{table}) "
            f"INSERT INTO tp.{table} ({', '.join(values)}) SELECT {', '.join(values.values())} FROM copies, seeds",
            times,
        )
    rows("UPDATE tp.tallies SET count = count * ?", times)
    check("instances", rows.count("instances"), times * SEED_COUNT)


async def _measure_slowest_page(url: str, size: int, rounds: int) -> Result:
    app = tp.App(url, work=False)
    transport, headers = httpx.ASGITransport(tp.create_server(app, token=_TOKEN)), {"authorization": f"Bearer {_TOKEN}"}
    async with app, httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers=headers) as client:
        check("tallies", sum(sum(each.states.values()) for each in await app.overview.definitions()), size)

        async def durations_ms(page: str) -> float:
            started_s = time.perf_counter()
            check(page, (await client.get(page)).status_code, 200)
            return (time.perf_counter() - started_s) * 1000

        medians = {page: statistics.median([await durations_ms(page) for _ in range(rounds + 2)]) for page in _PAGES}
    slowest = max(medians, key=medians.__getitem__)
    return Result(medians[slowest], slowest)


def run(load: Load) -> Result:
    size = load.shape[1]
    with databases.create_postgres_database() if load.store == "postgres" else databases.create_sqlite_file() as url:
        asyncio.run(start_seeds(url))
        duplicate_rows(Rows(url), size // SEED_COUNT)
        return asyncio.run(_measure_slowest_page(url, size, load.rounds))


if __name__ == "__main__":
    serve("Towpath", run)
