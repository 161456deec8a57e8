"""A program that starts instances until its files reach the size limit."""

import asyncio
import itertools
import logging.handlers
import os
import resource
import signal

import towpath as tp
from tests.support.flows import (
    build_event,
    build_sequence,
    build_task,
    list_history_entries,
    wait_for_context,
    wait_until,
)
from tests.support.processes import append_record

_FLOW = build_sequence(
    a=build_task(result="a"), pause=build_event("TIMER", timerDuration="PT0.05S"), b=build_task(result="b")
)
_MAX_FILE_BYTES = 1_000_000


def create_app(url, finish_event=None):
    app = tp.App(url, lease=0.5)

    @app.task
    async def work(job):
        if finish_event:
            await finish_event.wait()
        return f"{job.node_id} of {job.instance_id}"

    return app


async def assert_instances_complete(app, ids):
    for id in ids:
        assert await wait_for_context(app.run(id)) == {"a": f"a of {id}", "b": f"b of {id}"}
        completed_nodes = [entry.node_id for entry in await list_history_entries(app.run(id), "NODE_COMPLETED")]
        assert [completed_nodes.count(node) for node in ("a", "pause", "b")] == [1, 1, 1]


async def fill_disk(url, log, is_space_restored):
    """Record each acknowledged ID, the error and the number of job warnings. Handlers wait for a full disk."""
    log_handler, full, acknowledged = logging.handlers.BufferingHandler(10**6), asyncio.Event(), []
    logging.getLogger("towpath").addHandler(log_handler)

    def count_log_records(text):
        return sum(text in record.getMessage() for record in log_handler.buffer)

    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with create_app(url, full) as app:
        await app.deploy(_FLOW)
        resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_FILE_BYTES, original_limits[1]))
        try:
            for number in itertools.count():
                acknowledged.append((await app.start("flow", id=f"run-{number}")).id)
                append_record(log, acknowledged[-1])
        except tp.StoreError as error:
            append_record(log, error)
        # Lower the limit further, because a smaller commit could still fit into the remaining pages.
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(log) + 100, original_limits[1]))
        full.set()
        await wait_until(lambda: count_log_records("what a job") and count_log_records("cannot renew") > 4)
        assert (await app.run(acknowledged[0]).instance()).state == "WAITING"
        append_record(log, count_log_records("what a job"))
        if not is_space_restored:
            os.kill(os.getpid(), signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        await assert_instances_complete(app, acknowledged)
