"""The workflows of a chaos run, and the worker and client programs that run them."""

import asyncio
import faulthandler
import json
import logging
import random
import signal
import sys
import time
from collections import defaultdict

import towpath as tp
from tests.support.flows import build_event, build_graph, build_parallel, build_sequence, build_task
from tests.support.processes import append_record, read_records

PAUSE_MS = 300
_PAUSE = build_event("TIMER", timerDuration=f"PT{PAUSE_MS / 1000}S")
_MAX_CONCURRENT_ORDERS = 200

_PARTS = {"definitionID": "part", "forEach": "parts", "itemVariable": "part", "output": "packed"}
ORDER = build_parallel(
    "order",
    reserve=build_task("reserve", "reserved"),
    paid=build_event("MESSAGE", messageName="paid", correlationKey="order", resultVariable="payment"),
    pause=_PAUSE,
    parts={"nodeType": "SUBPROCESS", "config": {"children": [_PARTS], "resultVariable": "packed"}},
)
ORDER["nodes"] |= {"ship": build_task("ship", "shipped"), "overdue": build_event("TIMER", "ship", timerDuration="P1D")}
ORDER["edges"].pop()
ORDER["edges"] += build_graph("", {}, ["join", "ship", "end"], ["overdue", "end"])["edges"]
for edge in ORDER["edges"]:
    if edge["sourceNodeID"] == "parts":
        edge["action"] = "done"

PART = build_sequence(
    "part",
    pack=build_task("pack", "packed"),
    pause=_PAUSE,
    notify=build_event("MESSAGE", messageName="packed", correlationKey="part", payloadVariables=["part"])
    | {"throw": True},
)
LABEL = build_sequence("label")
LABEL["nodes"]["start"]["config"] = {"triggerType": "MESSAGE", "messageName": "packed", "resultVariable": "label"}
DEFINITIONS = (PART, LABEL, ORDER)


def _configure_logging(path):
    faulthandler.enable(sys.__stderr__)
    logging.basicConfig(filename=path, format="%(asctime)s %(process)d %(levelname)s %(message)s")


async def run_worker(url, log_directory, seed, lease_s):
    _configure_logging(log_directory / "towpath.log")
    app = tp.App(url, lease=lease_s)

    async def work(subject, job):
        rng = random.Random(f"{seed} {subject} {job.node_id} {job.attempt}")
        await asyncio.sleep(lease_s / 2 if rng.random() < 0.02 else rng.uniform(0, 0.05))
        if rng.random() < 0.03:
            raise ConnectionError("an injected failure")
        return f"{job.node_id} {subject}"

    retry = tp.Retry(delay="PT0.1S")

    @app.task("reserve", retry=retry)
    @app.task("ship", retry=retry)
    async def process_order(order, job):
        return await work(order, job)

    @app.task(retry=retry, concurrency=64)
    async def pack(part, job):
        return await work(part, job)

    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    await _retry_on_store_error(lambda: app.open(work=True))
    await stopped.wait()
    await app.close()


async def _retry_on_store_error(call):
    while True:
        try:
            return await call()
        except tp.StoreError:
            await asyncio.sleep(0.1)


def read_calls(path):
    """For each (kind, order), the logged statuses: "attempted" before each attempt, then the result, if any."""
    calls = defaultdict(list)
    for line in read_records(path):
        kind, order, status = json.loads(line)
        calls[kind, order].append(status)
    return calls


def build_order_context(seed, order):
    count = random.Random(f"{seed} {order}").choice([0, 0, 0, 0, 1, 2])
    return {"order": order, "parts": [f"{order}/{number}" for number in range(count)]}


async def run_client(url, log, seed, due_by_order):
    """Submit each order when it is due. After a kill, resume from `log` and repeat no acknowledged call."""
    _configure_logging(log.with_name("towpath.log"))
    app, previous_calls = tp.App(url), read_calls(log)

    async def log_call(kind, order, call):
        append_record(log, json.dumps([kind, order, "attempted"]))
        append_record(log, json.dumps([kind, order, await call(order)]))

    async def call_until_acknowledged(kind, order, call):
        if set(previous_calls[kind, order]) <= {"attempted"}:
            await _retry_on_store_error(lambda: log_call(kind, order, call))

    async def start(order):
        run = await app.start("order", build_order_context(seed, order), id=order)
        return "done" if run.created else "duplicate"

    async def pay(order):
        try:
            await app.send("paid", key=order, payload=f"paid {order}", id=order)
        except tp.DuplicateMessage:
            return "duplicate"
        return "done"

    async def amend(order):
        """This call has no idempotency key, so it is never retried and only the store prevents a duplicate."""
        try:
            await app.run(order).set_variables({"amended": order})
        except tp.StoreError:
            return "failed"
        return "done"

    async def submit_order(order):
        if random.Random(f"{seed} pay {order}").random() < 0.3:
            await asyncio.gather(
                call_until_acknowledged("pay", order, pay), call_until_acknowledged("start", order, start)
            )
        else:
            await call_until_acknowledged("start", order, start)
            if not previous_calls["amend", order]:
                await log_call("amend", order, amend)
            await call_until_acknowledged("pay", order, pay)
        semaphore.release()

    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_ORDERS)
    await _retry_on_store_error(lambda: app.open(work=False))
    async with asyncio.TaskGroup() as group:
        for order, due_s in due_by_order.items():
            if due_s > time.time():
                await asyncio.sleep(due_s - time.time())
            await semaphore.acquire()
            group.create_task(submit_order(order))
    await app.close()
