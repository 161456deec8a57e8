"""Programs that tests run in several processes on one database."""

import asyncio

import towpath as tp
from tests.support.flows import wait_until
from tests.support.processes import append_record, read_records


async def open_concurrently(url, log, count):
    append_record(log, "ready")
    await wait_until(lambda: len(read_records(log)) == count)
    async with tp.App(url, work=False):
        pass


async def run_limited_worker(url, log, name, limit):
    """A job ends only once the file `log.go` exists."""
    app = tp.App(url)

    @app.task(concurrency=limit)
    async def work():
        append_record(log, f"+{name}")
        await wait_until(log.with_suffix(".go").exists)
        await asyncio.sleep(0.005)
        append_record(log, f"-{name}")

    async with app:
        await asyncio.Event().wait()
