"""From the call of `start` in one process to the first line of the handler in another, which was idle."""

import asyncio
import multiprocessing
import random
import statistics
import time

import towpath as tp
from bench.drivers import databases, workloads
from bench.drivers.protocol import Load, Result, check, serve

_STARTS_PER_ROUND = 30
_DELAY_RANGE_S = (0.02, 0.05)
"""The delay is random, so that starts are not synchronized with the worker's polls."""


def _work(url: str) -> None:
    app = tp.App(url)

    @app.task
    async def work() -> float:
        return time.time()

    with app.sync:
        multiprocessing.parent_process().join()


async def _measure(url: str, load: Load) -> Result:
    async def pickup_ms() -> float:
        await asyncio.sleep(random.uniform(*_DELAY_RANGE_S))
        started_s = time.time()
        started = await app.start("p")
        return ((await started.result(timeout=60)).context["i"] - started_s) * 1000

    async with tp.App(url, work=False) as app:
        await app.deploy(workloads.build_definition("seq", 1))
        await pickup_ms()  # Waits for the worker to come up.
        rounds = [[await pickup_ms() for _ in range(_STARTS_PER_ROUND)] for _ in range(load.rounds)]
    best = min(rounds, key=statistics.median)
    return Result(statistics.median(best), f"slowest {max(best):.0f} ms")


def run(load: Load) -> Result:
    check("store", load.store, "postgres")
    with databases.create_postgres_database() as url:
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(url,))
        worker.start()
        try:
            return asyncio.run(_measure(url, load))
        finally:
            worker.kill()
            worker.join()


if __name__ == "__main__":
    serve("Towpath", run)
