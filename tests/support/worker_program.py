"""The programs that tests run as other processes, and stop or kill.

To cover another node type in the kill test, add a `Workload` to `WORKLOADS` and its handlers to `create_app`.
"""

import asyncio
import os
import signal
import threading
from contextlib import suppress
from typing import NamedTuple

import towpath as tp
from tests.support.activities import add_edge_actions, build_activity
from tests.support.flows import build_event, build_parallel, build_sequence, build_task, wait_until
from tests.support.processes import append_record

LEASE_S = 0.2


class Workload(NamedTuple):
    definition: dict
    context: dict
    expected: dict
    """The context at the end. Each instance also has its id in `key`."""
    completed_once: list[str]
    """Nodes that history must show as completed exactly once."""


def _add_counter(node):
    """Increment a counter inside the step, to detect a step that is applied twice."""
    return node | {"effects": [{"set": {"entered": {"+": [{"var": "entered"}, 1]}}}]}


_ADD, _FLAKY = _add_counter(build_task("add", "n")), _add_counter(build_task("add_at_second_attempt", "n"))
_TIMER = _add_counter(build_event("TIMER", timerDuration="PT0.01S"))
_LARGE = {"padding": "x" * 5000}
_CHILDREN = {"definitionID": "child", "forEach": "items", "itemVariable": "n", "output": "n"}

CHILD = build_sequence("child", a=build_task("add", "n"))

WORKLOADS = [
    Workload(
        build_sequence("line", a=_ADD, b=_FLAKY, timer=_TIMER, c=_add_counter(build_task("add_in_thread", "n"))),
        {"n": 0, "entered": 0},
        {"n": 3, "entered": 4},
        ["a", "b", "timer", "c", "end"],
    ),
    Workload(
        build_parallel("fan", **{name: _add_counter(build_task("add", name)) for name in "abc"}),
        {"n": 0, "entered": 0, **_LARGE},
        {"n": 0, "entered": 3, "a": 1, "b": 1, "c": 1, **_LARGE},
        ["a", "b", "c", "end"],
    ),
    Workload(
        add_edge_actions(
            build_sequence(
                "family",
                all=_add_counter(
                    build_activity("SUBPROCESS", children=[_CHILDREN], maxParallel=2, resultVariable="sums")
                ),
            )
        ),
        {"items": [10, 20, 30], "entered": 0},
        {"items": [10, 20, 30], "entered": 1, "sums": [11, 21, 31]},
        ["all", "end"],
    ),
    Workload(
        add_edge_actions(
            build_sequence(
                "outside",
                user_task=_add_counter(build_activity("STATE", assignee="clerk", resultVariable="said")),
                callback=_add_counter(build_activity("WAIT", resultVariable="called")),
                message=_add_counter(
                    build_event("MESSAGE", messageName="paid", correlationKey="key", resultVariable="got")
                ),
            )
        ),
        {"entered": 0},
        {"entered": 3, "said": "yes", "called": "back", "got": "money"},
        ["user_task", "callback", "message", "end"],
    ),
]


def create_app(url):
    app = tp.App(url, lease=LEASE_S)

    @app.task
    async def add(n: int):
        await asyncio.sleep(0.002)
        return n + 1

    @app.task
    def add_in_thread(n: int):
        return n + 1

    @app.task(retry=tp.Retry(delay=0.001))
    async def add_at_second_attempt(n: int, job: tp.Job):
        if job.attempt == 1:
            raise ConnectionError
        return n + 1

    return app


async def send_external_triggers(app, accepted_log):
    """Complete user tasks, resume waits and send messages in a loop, and record each accepted call."""

    async def record_if_accepted(label, call):
        with suppress(tp.Refused):
            await call
            append_record(accepted_log, label)

    async def send_triggers(run):
        for token in (await run.instance()).waiting:
            # The message is sent with the callback, so it arrives sometimes before its wait and sometimes after.
            calls = {}
            if token.position_node_id == "user_task":
                calls["act"] = run.act(token.ticket, "go", "yes", "clerk")
            else:
                calls["send"] = app.send("paid", key=run.id, payload="money", id=run.id)
            if token.position_node_id == "callback":
                calls["resume"] = app.resume_from_external(token.wait.key, "back")
            await asyncio.gather(*(record_if_accepted(f"{name} {run.id}", call) for name, call in calls.items()))

    while True:
        waiting = await app.instances(state="WAITING", definition_id="outside")
        await asyncio.gather(asyncio.sleep(0.005), *(send_triggers(app.run(item.id)) for item in waiting.items))


async def work_under_load(url, acknowledged, accepted_log, start_file):
    """Once `start_file` exists, start instances in a loop, and record each once `start` has returned."""

    async def start_repeatedly(workload):
        while True:
            key = os.urandom(8).hex()
            run = await app.start(workload.definition["id"], workload.context | {"key": key}, id=key)
            append_record(acknowledged, f"{workload.definition['id']} {run.id}")
            await asyncio.sleep(0.01)

    app = create_app(url)
    await app.open(work=False)
    # Import the driver, connect and compile while the worker before this one still runs.
    await asyncio.gather(*(app.definition(workload.definition["id"]) for workload in WORKLOADS))
    await wait_until(start_file.exists)
    app.session().start_work()
    await asyncio.gather(send_external_triggers(app, accepted_log), *map(start_repeatedly, WORKLOADS))


async def work_with_fatal_handler(url, calls):
    """Returns once every instance has ended or has an incident."""
    app = tp.App(url, lease=LEASE_S)

    @app.task
    async def work(fatal: bool):
        if fatal:
            append_record(calls, "fatal")
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(0.02)

    async def is_settled():
        return all(instance.incidents for instance in (await app.instances(state="WAITING")).items)

    async with app:
        await wait_until(is_settled)


async def work_and_freeze(url):
    """Stops its own process in the handler, at a moment when it holds no lock on the database."""
    app, returned, renewing = tp.App(url, lease=LEASE_S), asyncio.Event(), threading.Lock()

    @app.task
    async def work():
        returned.set()
        with renewing:
            os.kill(os.getpid(), signal.SIGSTOP)
        return "stale"

    def renew_under_lock(procedure):
        with renewing:
            return write_blocking(procedure)

    await app.open(work=False)
    database = app.session().database
    # The heartbeat is the only writer while the handler runs.
    write_blocking, database.write_blocking = database.write_blocking, renew_under_lock
    app.session().start_work()
    await returned.wait()
    await app.close()


async def start_instances_with_fixed_ids(url, definition, count, created):
    async with tp.App(url, work=False) as app:
        await app.deploy(definition)
        for number in range(count):
            if (await app.start(definition["id"], {"n": number}, id=f"order-{number}")).created:
                append_record(created, number)
