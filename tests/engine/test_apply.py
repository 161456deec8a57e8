"""`apply_requests` needs no database and no event loop."""

import towpath as tp
from towpath.compiler import compile_definition
from towpath.core.triggers import Cancel, SetVariables, TaskCompleted
from towpath.engine.apply import InstanceBatch, apply_requests
from towpath.engine.requests import Request, create_start_trigger

NOW_MS = 1000


def create_batch(*triggers):
    """`None` among the triggers stands for the instance's `Start`."""
    definition = tp.load_definition(tp.workflow("flow", tp.task("work")))
    plan = compile_definition(definition, tp.App("memory://").settings.execution_config)
    start = create_start_trigger(plan, "version", {}, NOW_MS)
    return InstanceBatch("id", [Request("id", trigger or start) for trigger in triggers], plan=plan)


def test_rejected_request_does_not_affect_the_others():
    batch = create_batch(Cancel("early"), None, TaskCompleted("unknown"), Cancel("late"))
    apply_requests(batch, NOW_MS, {})
    early_cancel, start, completion, late_cancel = (request.rejection for request in batch.requests)
    assert isinstance(early_cancel, tp.NotFound) and isinstance(completion, tp.StaleTrigger)
    assert (start, late_cancel) == (None, None)
    assert (batch.failure, batch.changes.instance.state, len(batch.changes.records)) == (None, "CANCELLED", 2)


def test_requests_beyond_max_bytes_are_postponed_in_order():
    batch = create_batch(None, *(SetVariables({"text": letter * 5000}) for letter in "abc"))
    requests = batch.requests
    apply_requests(batch, NOW_MS, {}, max_bytes=4000)
    assert (batch.requests, batch.postponed) == (requests[:2], requests[2:])
    assert batch.changes.instance.context == {"text": "a" * 5000}
