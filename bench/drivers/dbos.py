"""DBOS, with workflows started directly (no queue). With no Conductor key and no OTLP it talks only to its database."""

import asyncio
import contextlib
import itertools
from functools import partial
from importlib.metadata import version

from dbos import DBOS

from bench.drivers import databases, timing
from bench.drivers.protocol import Load, Result, check, serve

_LONG_INSTANCE_STEPS = 1000
_CONNECTIONS = 20

handler_calls = itertools.count()


@DBOS.step()
def step(i):
    next(handler_calls)
    return i + 1


@DBOS.step()
async def async_step(i):
    next(handler_calls)
    return i + 1


@DBOS.workflow()
def chain(size):
    i = 0
    while i < size:
        i = step(i)
    return i


@DBOS.workflow()
async def async_chain(size):
    i = 0
    while i < size:
        i = await async_step(i)
    return i


@DBOS.workflow()
async def fan(size):
    return sum(await asyncio.gather(*(async_step(0) for _ in range(size))))


def run(load: Load) -> Result:
    kind, size = load.shape
    results: list[int] = []

    def direct() -> int:
        results.append(chain(size))
        return size

    def in_threads(count: int) -> int:
        handles = [DBOS.start_workflow(chain, size) for _ in range(count)]
        results.extend(handle.get_result() for handle in handles)
        return count * size

    async def gather(count: int) -> int:
        results.extend(await asyncio.gather(*((fan if kind == "fan" else async_chain)(size) for _ in range(count))))
        return count * size

    def on_loop(count: int) -> int:
        return runner.run(gather(count))

    alone = load.figure == "latency_ms" or size >= _LONG_INSTANCE_STEPS
    settings = {} if kind == "fan" else {"sync, 1 in flight": direct}
    for count in [1] if alone else [1, 4, 16]:
        if kind != "fan" and count > 1:
            settings[f"threads, {count} in flight"] = partial(in_threads, count)
        settings[f"async, {count} in flight"] = partial(on_loop, count)

    with contextlib.ExitStack() as stack:
        if load.store == "postgres":
            url = stack.enter_context(databases.create_postgres_database())
        else:
            check("store", load.store, "sqlite")
            url = "sqlite:///" + stack.enter_context(databases.create_sqlite_file())
        quiet = {"enable_otlp": False, "log_level": "ERROR"}
        DBOS(config={"name": "bench", "system_database_url": url, "sys_db_pool_size": _CONNECTIONS, **quiet})
        DBOS.launch()
        runner = stack.enter_context(asyncio.Runner())
        stack.callback(DBOS.destroy)
        result = timing.measure_best(load, {name: timing.repeat_batch(batch) for name, batch in settings.items()})
        check("results", set(results), {size})
        check("handler calls", next(handler_calls), len(results) * size)
        stored = DBOS.list_workflows(status="SUCCESS", load_input=False, load_output=False)
        check("instances stored as SUCCESS", len(stored), len(results))
        check("steps stored", len(DBOS.list_workflow_steps(stored[-1].workflow_id)), size)
    return result


if __name__ == "__main__":
    serve(f"DBOS {version('dbos')}", run)
