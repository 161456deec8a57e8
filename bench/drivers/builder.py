"""Towpath's `WorkflowEngineBuilder` on its in-memory adapters, with a full activity log."""

import asyncio
import time
from collections import deque

import towpath as tp
from bench.drivers import timing, workloads
from bench.drivers.protocol import Load, Result, check, serve


class Queue:
    """Each task is completed from outside the engine, so every step takes the lock, loads and saves."""

    def __init__(self) -> None:
        self.tasks: deque[tuple[str, str, int]] = deque()

    def dispatch(self, instance_id, ticket, task_type, payload, context) -> None:
        self.tasks.append((instance_id, ticket, context["i"]))


class Inline(Queue):
    """Each task is completed from inside `dispatch`, as the peer calls its handlers. Every step is still saved."""

    engine: tp.WorkflowEngine

    def dispatch(self, instance_id, ticket, task_type, payload, context):
        return self.engine.on_task_completed(instance_id, ticket, context["i"] + 1)


def run(load: Load) -> Result:
    check("store", load.store, "memory")
    kind, size = load.shape
    queue, storage, log = Inline() if load.inline else Queue(), tp.InMemStateStorage(), tp.InMemActivityLogStorage()
    registry = tp.InMemWorkflowRegistry()
    registry.add(workloads.build_definition(kind, size))
    engine = queue.engine = (
        tp.WorkflowEngineBuilder()
        .with_state_storage(storage)
        .with_task_dispatcher(queue)
        .with_engine_notifier(tp.LoggingEngineNotifier())
        .with_in_process_lock()
        .with_error_handler(tp.LoggingEngineErrorHandler())
        .with_activity_log_storage(log)
        .with_definition_registry(registry)
        .with_condition_evaluator(tp.JsonLogicEvaluator())
        .build()
    )
    ids: list[str] = []

    async def work(seconds: float) -> int:
        steps, deadline = 0, time.perf_counter() + seconds
        while not steps or time.perf_counter() < deadline:
            ids.append(await engine.start("p", None, {"i": 0}))
            while queue.tasks:
                instance_id, ticket, i = queue.tasks.popleft()
                await engine.on_task_completed(instance_id, ticket, i + 1)
            steps += size
        return steps

    async def check_stored() -> None:
        tasks, final = set(workloads.list_task_ids(kind, size)), workloads.build_final_context(kind, size)
        for instance_id in ids:
            instance, history = await storage.load(instance_id), await log.list_for_instance(instance_id)
            check("stored result", (instance.state, instance.context), ("SUCCEEDED", final))
            check("steps in the log", sum(e.type == "NODE_COMPLETED" and e.node_id in tasks for e in history), size)

    with asyncio.Runner() as runner:
        result = timing.measure_best(load, {"": lambda seconds: runner.run(work(seconds))})
        runner.run(check_stored())
    return result


if __name__ == "__main__":
    serve("Towpath", run)
