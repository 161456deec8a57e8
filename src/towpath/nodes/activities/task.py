"""TASK: creates a job for a worker and waits for its outcome."""

from typing import Any

from towpath.core.faults import Fault
from towpath.core.handlers import NodeHandler
from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.paths import select_variables
from towpath.core.plan import Plan, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Token, Wait, WaitKind
from towpath.core.triggers import TaskCompleted, TaskEscalated, TaskFailed, TicketTrigger
from towpath.model.configs import TaskConfig
from towpath.nodes.events.subscriptions import catch_error, catch_escalation, fail_if_caller_catches, forward_to_caller

_DISPATCHED = Log.TASK_DISPATCHED


class TaskHandler(NodeHandler[TaskConfig, Wait]):
    node_type = "TASK"

    def prepare(self, node: PlanNode[TaskConfig, Wait], plan: Plan) -> Wait:
        return Wait(WaitKind.JOB, node.config.task_type)

    def enter(self, step: Step, token: Token, node: PlanNode[TaskConfig, Wait]) -> None:
        wait, names = node.prepared, node.config.payload_variables
        if names is not None:
            # The payload is evaluated now, so that every attempt under one idempotency key has the same input.
            wait = Wait(WaitKind.JOB, wait.name, None, select_variables(step.variables(token), names))
        step.log(_DISPATCHED, token)
        step.wait(token, wait)

    def trigger(self, step: Step, token: Token, node: PlanNode[TaskConfig, Wait], trigger: TicketTrigger) -> None:
        if isinstance(trigger, TaskCompleted):
            if node.stores_result:
                self._store_result(step, token, node, trigger.result)
            step.take(token, node.edges[0])
        elif isinstance(trigger, TaskFailed):
            step.log(Log.ERROR_RAISED, token, {"code": trigger.code}, {"message": trigger.message})
            error = (step, token, trigger.code, trigger.message)
            if not (trigger.catchable and (catch_error(*error) or fail_if_caller_catches(*error))):
                cause = trigger.message or f"no ERROR event catches {trigger.code!r} from {node.id!r}"
                raise Fault(cause, code=trigger.code, traceback=trigger.traceback)
        elif isinstance(trigger, TaskEscalated):
            step.log(Log.ESCALATION_RAISED, token, {"code": trigger.code}, {"message": trigger.message})
            if not catch_escalation(step, token, trigger.code) and node.propagates_to_caller:
                forward_to_caller(step, False, trigger.code, trigger.message)
        else:
            super().trigger(step, token, node, trigger)

    @staticmethod
    def _store_result(step: Step, token: Token, node: PlanNode[TaskConfig, Wait], result: Any) -> None:
        try:
            step.store_result(token, node, result)
        except Exception:
            step.log(Log.LATE_RESULT, token, None, {"result": result})
            raise
