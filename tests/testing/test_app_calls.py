"""Code that a simulation runs reaches the simulation when it calls its app."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import towpath as tp
from towpath.testing import Simulation

FLOW = tp.workflow("flow", tp.task("notify"), tp.message("shipped"))


def build_callers(app, executor, database_path):
    def call_sync():
        app.sync.send("shipped")

    def call_inside_with():
        with app.sync:
            call_sync()

    def call_run(job):
        app.sync.run(job.instance_id).send("shipped")

    def call_from_thread():
        thread = threading.Thread(target=call_sync)
        thread.start()
        thread.join()

    def call_from_executor():
        executor.submit(call_sync).result()

    def call_in_transaction():
        with closing(sqlite3.connect(database_path)) as connection, connection:
            app.sync.send("shipped", transaction=connection)

    async def call_async():
        await app.send("shipped")

    async def call_from_default_executor():
        await asyncio.get_running_loop().run_in_executor(None, call_sync)

    sync_callers = [call_sync, call_inside_with, call_run, call_from_thread, call_from_executor, call_in_transaction]
    return [*sync_callers, call_async, call_from_default_executor]


@pytest.mark.parametrize("caller_index", range(8))
async def test_handler_reaches_the_simulation_while_the_real_app_is_open(tmp_path, caller_index):
    app = tp.App(tmp_path / "real.db")
    with ThreadPoolExecutor(1) as executor:
        app.task("notify")(build_callers(app, executor, tmp_path / "real.db")[caller_index])
        async with app, Simulation(app, restart=True) as simulation:
            await simulation.deploy(FLOW)
            assert (await simulation.start("flow")).state == "SUCCEEDED"
            assert (await app.kept_messages()).items == []
            # The executor's thread, which the handler may have started, serves the real app again.
            assert await asyncio.wrap_future(executor.submit(app.sync.deployments)) == []


def test_subscriber_reaches_the_simulation(tmp_path):
    app = tp.App(tmp_path / "real.db")

    @app.on("incident.opened")
    def cancel_instance(event):
        app.sync.run(event.instance_id).cancel()

    with Simulation(app) as simulation:
        simulation.deploy(FLOW)
        simulation.start("flow")
        assert simulation.fail("notify", "BROKEN").state == "CANCELLED"
    assert list(tmp_path.iterdir()) == []


def test_handler_waits_for_an_instance_that_it_starts(db_url):
    app = tp.App("memory://")
    app.task("double")(lambda number: number * 2)

    @app.task
    def delegate(job):
        app.sync.start("flow", id=f"unfinished-{job.key}")
        return app.sync.start("inner", {"number": 21}).result(timeout=30).context["doubled"]

    for _ in range(2):
        with Simulation(app, db=db_url) as simulation:
            simulation.deploy(FLOW)
            simulation.deploy(tp.workflow("inner", tp.task("double", into="doubled")))
            simulation.deploy(tp.workflow("outer", tp.task("delegate", into="answer")))
            assert simulation.start("outer").context == {"answer": 42}


def test_thread_that_outlives_the_simulation_cannot_call_the_app(tmp_path):
    app, release, futures = tp.App(tmp_path / "real.db"), threading.Event(), []
    with ThreadPoolExecutor() as executor:

        @app.task
        def notify():
            futures.append(executor.submit(lambda: release.wait(30) and app.sync.send("shipped")))

        with Simulation(app) as simulation:
            simulation.deploy(FLOW)
            simulation.start("flow")
        release.set()
    with pytest.raises(tp.TowpathError, match=r"simulation .* has ended"):
        futures[0].result()
    assert list(tmp_path.iterdir()) == []
