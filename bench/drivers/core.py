"""Towpath's core alone. Each task is a step of its own, and its history is kept."""

import os
from collections import deque

from bench.drivers import timing, workloads
from bench.drivers.protocol import Load, Result, check, serve
from towpath.compiler import compile_definition
from towpath.core.faults import FaultPolicy
from towpath.core.handlers import InMemoryNodeHandlerRegistry
from towpath.core.instance import Instance, Origin
from towpath.core.plan import ExecutionConfig
from towpath.core.step import create_first_step
from towpath.core.triggers import Start, TaskCompleted, Trigger
from towpath.formats.loading import load_definition
from towpath.nodes.registration import register_bpmn_handlers


def run(load: Load) -> Result:
    kind, size = load.shape
    register_bpmn_handlers(handlers := InMemoryNodeHandlerRegistry())
    plan = compile_definition(
        load_definition(workloads.build_definition(kind, size)),
        ExecutionConfig(handlers=handlers, policy=FaultPolicy.FAIL),
    )
    final = workloads.build_final_context(kind, size)

    def handler(i: int) -> int:
        return i + 1

    def run_instance() -> int:
        instance = Instance("i", Origin("p", "", "start", os.urandom(16).hex(), 0))
        triggers: deque[Trigger] = deque([Start(instance.origin, {"i": 0})])
        history = []
        while triggers:
            step = create_first_step(plan, instance)
            step.apply(triggers.popleft(), 0)
            history += step.changes.records
            for token in step.changes.added_tokens.values():
                if token.wait:
                    triggers.append(TaskCompleted(token.ticket, handler(instance.context["i"])))
        check("result", (instance.state, instance.context, len(history)), ("SUCCEEDED", final, size + 1))
        return size

    return timing.measure_best(load, {"": timing.repeat_batch(run_instance)})


if __name__ == "__main__":
    serve("Towpath", run)
