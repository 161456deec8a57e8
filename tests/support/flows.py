"""Builds small definitions, and waits for and inspects their instances."""

import asyncio
import inspect
from itertools import pairwise

TIMEOUT_S = 60


def build_task(task_type="work", result=None, **config):
    return {"nodeType": "TASK", "config": {"taskType": task_type, "resultVariable": result, **config}}


def build_event(event_type, on=None, interrupts=True, **config):
    attached = {"attachedToNodeID": on, "cancelActivity": interrupts} if on else {}
    return {"nodeType": "EVENT", "eventType": event_type, "config": config, **attached}


def build_graph(id, nodes, *paths):
    """Each path is a list of node ids. `start` and `end` need not be in `nodes`."""
    edges = [{"sourceNodeID": a, "destinationNodeID": b} for path in paths for a, b in pairwise(path)]
    return {"id": id, "nodes": {"start": {"nodeType": "START"}, "end": {"nodeType": "END"}, **nodes}, "edges": edges}


def build_sequence(id="flow", **nodes):
    return build_graph(id, nodes, ["start", *nodes, "end"])


def build_boundary_definition(host, boundary, then=None):
    """The boundary event's branch passes through the optional node `then`."""
    branch = {"boundary": boundary, **({"then": then} if then else {})}
    return build_graph("flow", {"host": host, **branch}, ["start", "host", "end"], [*branch, "end"])


def build_parallel(id="flow", **branches):
    gateway = {"nodeType": "GATEWAY", "gatewayType": "AND"}
    split, join = {"mode": "SPLIT", "joinNodeID": "join"}, {"mode": "JOIN", "splitNodeID": "split"}
    nodes = {"split": gateway | split, "join": gateway | join, **branches}
    return build_graph(id, nodes, ["start", "split"], *(["split", name, "join"] for name in branches), ["join", "end"])


async def deploy_and_start(app, definition, context=None, **options):
    return await app.start((await app.deploy(definition)).id, context, **options)


async def wait_for_context(run):
    return (await run.result(TIMEOUT_S)).context


async def wait_until(condition):
    """Returns the first true value of a plain or async function."""
    async with asyncio.timeout(TIMEOUT_S):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.005)


async def list_history_entries(run, entry_type):
    return [entry for entry in await run.history() if entry.type == entry_type]
