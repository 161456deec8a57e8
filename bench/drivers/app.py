"""Towpath's `App`, at its default settings."""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import towpath as tp
from bench.drivers import databases, timing, workloads
from bench.drivers.protocol import Load, Result, check, serve

_VERIFIED_STEP_COUNT = 10_000


def run(load: Load) -> Result:
    kind, size = load.shape
    padding = {"padding": "x" * load.padding_bytes} if load.padding_bytes else {}
    first, final = {"i": 0} | padding, workloads.build_final_context(kind, size) | padding
    handler_calls = itertools.count()  # next() is safe from the threads of plain handlers.
    ids: list[str] = []

    def plain_handler(i: int) -> int:
        next(handler_calls)
        return i + 1

    async def async_handler(i: int) -> int:
        next(handler_calls)
        return i + 1

    def check_and_continue(instance: tp.WorkflowInstance, deadline: float) -> bool:
        check("result", instance.context, final)
        ids.append(instance.id)
        return time.perf_counter() < deadline

    async def run_client(deadline: float) -> None:
        while check_and_continue(await (await app.start("p", first)).result(), deadline):
            pass

    def run_blocking_client(deadline: float) -> None:
        while check_and_continue(app.sync.start("p", first).result(), deadline):
            pass

    async def work(seconds: float) -> int:
        before, deadline = len(ids), time.perf_counter() + seconds
        loop = asyncio.get_running_loop()
        blocking = [loop.run_in_executor(pool, run_blocking_client, deadline) for _ in range(load.threads)]
        await asyncio.gather(*(blocking or (run_client(deadline) for _ in range(load.in_flight))))
        return (len(ids) - before) * size

    database = (
        databases.create_postgres_database()
        if load.store == "postgres"
        else databases.create_sqlite_file(load.database)
    )
    with database as url, asyncio.Runner() as runner, ThreadPoolExecutor(load.threads or 1) as pool:
        app = tp.App(url)
        app.task("work")(plain_handler if load.plain_handlers else async_handler)
        runner.run(app.open(work=True))
        try:
            runner.run(app.deploy(workloads.build_definition(kind, size)))
            result = timing.measure_best(load, {"": lambda seconds: runner.run(work(seconds))})
        finally:
            runner.run(app.close())
        check("handler calls", next(handler_calls), len(ids) * size)
        runner.run(_check_stored(url, load, ids, final))
    return result


async def _check_stored(url: str, load: Load, ids: list[str], final: dict[str, object]) -> None:
    """Reads through a new App, so that no cache hides what the database holds."""
    kind, size = load.shape
    tasks = set(workloads.list_task_ids(kind, size))
    async with tp.App(url, work=False) as app:
        page = await app.instances(state="SUCCEEDED", definition_id="p")
        succeeded = len(page.items)
        while page.next_cursor:
            page = await app.instances(state="SUCCEEDED", definition_id="p", cursor=page.next_cursor)
            succeeded += len(page.items)
        check("instances stored as SUCCEEDED", succeeded, len(ids))
        for instance_id in ids[:: max(1, len(ids) * size // _VERIFIED_STEP_COUNT)]:
            stored = app.run(instance_id)
            check("stored result", (await stored.instance()).context, final)
            steps = sum(entry.type == "NODE_COMPLETED" and entry.node_id in tasks for entry in await stored.history())
            check("steps in the history", steps, size)


if __name__ == "__main__":
    serve("Towpath", run)
