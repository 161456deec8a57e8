"""Assembles an engine from ports."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from towpath._util.errors import InvalidValue
from towpath._util.limits import Limits
from towpath._util.time import read_system_clock_ms
from towpath.core.faults import Fault, FaultPolicy
from towpath.core.handlers import InMemoryNodeHandlerRegistry
from towpath.core.plan import Effect, ExecutionConfig, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Token, TokenStrategy, Wait, WaitKind
from towpath.engine.notifications import EngineErrorHandler, EngineNotifier
from towpath.expressions.jsonlogic import ConditionEvaluator
from towpath.nodes.events.intermediate import MessageHandler
from towpath.nodes.registration import register_bpmn_handlers
from towpath.ports import protocols
from towpath.ports.adapters.locks import NESTED_TIMEOUT_MS, DistributedInstanceLock, InProcessInstanceLock
from towpath.ports.adapters.notifiers import LoggingEventNodeLifecycleHook
from towpath.ports.adapters.retry import ExponentialBackoffRetryPolicy
from towpath.ports.workflow_engine import BasicWorkflowEngine

_METHODS_BY_REQUIRED_OPTION = {
    "storage": "with_state_storage",
    "dispatcher": "with_task_dispatcher",
    "notifier": "with_engine_notifier",
    "lock": "with_in_process_lock or with_distributed_lock",
    "error_handler": "with_error_handler",
    "activity_log": "with_activity_log_storage",
    "registry": "with_definition_registry",
    "evaluator": "with_condition_evaluator",
}


class _UnroutedMessageHandler(MessageHandler):
    """The application routes messages, so `correlationKey` may be free text. Only a usable variable gives a key."""

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        try:
            super().enter(step, token, node)
        except Fault:
            if node.throws:
                raise
            step.wait(token, Wait(WaitKind.MESSAGE, node.config.message_name))


class WorkflowEngineBuilder:
    """Builds a `BasicWorkflowEngine` on the application's ports. Each `with_...` method returns the builder."""

    def __init__(self) -> None:
        self._ports: dict[str, Any] = {
            "save_retry_policy": ExponentialBackoffRetryPolicy(),
            "hook": LoggingEventNodeLifecycleHook(),
            "outbox": None,
            "clock_ms": read_system_clock_ms,
        }
        self._config: dict[str, Any] = {"policy": FaultPolicy.FAIL, "handlers": {}}
        self._lock_kinds: set[str] = set()

    def with_state_storage(self, storage: protocols.StateStorage) -> Self:
        """Store instances in `storage`. Required."""
        return self._set_options(self._ports, storage=storage)

    def with_task_dispatcher(self, dispatcher: protocols.TaskDispatcher) -> Self:
        """Send jobs to `dispatcher`. Required."""
        return self._set_options(self._ports, dispatcher=dispatcher)

    def with_engine_notifier(self, notifier: EngineNotifier) -> Self:
        """Call `notifier` after each saved step. Required."""
        return self._set_options(self._ports, notifier=notifier)

    def with_in_process_lock(self, lock: protocols.InstanceLock | None = None) -> Self:
        """Lock instances with `lock`, by default a new `InProcessInstanceLock`. One kind of lock is required."""
        self._lock_kinds.add("in process")
        return self._set_options(self._ports, lock=InProcessInstanceLock() if lock is None else lock)

    def with_distributed_lock(
        self, adapter: protocols.DistributedLockAdapter, *, nested_timeout_ms: float | None = NESTED_TIMEOUT_MS
    ) -> Self:
        """Lock instances across processes, with a `DistributedInstanceLock` of `adapter` and `nested_timeout_ms`."""
        self._lock_kinds.add("distributed")
        lock = DistributedInstanceLock(adapter, nested_timeout_ms=nested_timeout_ms)
        return self._set_options(self._ports, lock=lock)

    def with_error_handler(self, handler: EngineErrorHandler) -> Self:
        """Report faults, and errors that have no caller, to `handler`. Required."""
        return self._set_options(self._ports, error_handler=handler)

    def with_activity_log_storage(self, storage: protocols.ActivityLogStorage) -> Self:
        """Append the history of instances to `storage`. Required."""
        return self._set_options(self._ports, activity_log=storage)

    def with_definition_registry(self, registry: protocols.WorkflowDefinitionRegistry) -> Self:
        """Load definitions from `registry`. Required."""
        return self._set_options(self._ports, registry=registry)

    def with_condition_evaluator(self, evaluator: ConditionEvaluator) -> Self:
        """Evaluate conditions with `evaluator`, such as a `JsonLogicEvaluator`. Required."""
        return self._set_options(self._config, evaluator=evaluator)

    def with_token_strategy(self, strategy: TokenStrategy) -> Self:
        """Assign token IDs with `strategy`. The default is `NewTokenPerIterationStrategy`."""
        return self._set_options(self._config, strategy=strategy)

    def with_save_retry_policy(self, policy: protocols.RetryPolicy) -> Self:
        """Retry a step after a version conflict as `policy` allows. The default is `ExponentialBackoffRetryPolicy`."""
        return self._set_options(self._ports, save_retry_policy=policy)

    def with_event_node_lifecycle_hook(self, hook: protocols.EventNodeLifecycleHook) -> Self:
        """Arm and disarm timers and subscriptions with `hook`. The default hook only logs."""
        return self._set_options(self._ports, hook=hook)

    def with_outbox(self, outbox: protocols.Outbox) -> Self:
        """Publish outbox events to `outbox`. By default they are discarded."""
        return self._set_options(self._ports, outbox=outbox)

    def with_node_handlers(self, handlers: InMemoryNodeHandlerRegistry) -> Self:
        """Add the node types in `handlers` to START, END, TASK, gateways and events."""
        return self._set_options(self._config, handlers=handlers)

    def with_effects(self, effects: Mapping[str, Effect]) -> Self:
        """Provide the `effects` that definitions refer to by name."""
        return self._set_options(self._config, effects=effects)

    def with_fault_policy(self, policy: FaultPolicy) -> Self:
        """Set whether a fault fails the instance (`FAIL`, the default) or stops only its token (`INCIDENT`)."""
        return self._set_options(self._config, policy=FaultPolicy(policy))

    def with_limits(self, limits: Limits) -> Self:
        """Enforce `limits` instead of the default `Limits()`."""
        return self._set_options(self._config, limits=limits)

    def with_clock(self, now_ms: Callable[[], int]) -> Self:
        """Read the time, in milliseconds since the Unix epoch, from `now_ms`. This is for tests."""
        return self._set_options(self._ports, clock_ms=now_ms)

    def build(self) -> BasicWorkflowEngine:
        """Return a new engine.

        Raises:
            InvalidValue: A required port is missing, or both kinds of lock are set.
        """
        options = self._ports | self._config
        if missing := [method for name, method in _METHODS_BY_REQUIRED_OPTION.items() if options.get(name) is None]:
            raise InvalidValue(f"required ports are missing; call {', '.join(missing)}")
        if len(self._lock_kinds) > 1:
            raise InvalidValue("call only one of with_in_process_lock and with_distributed_lock")
        registry = InMemoryNodeHandlerRegistry(self._config["handlers"].values())
        register_bpmn_handlers(registry)
        handlers = {**registry, _UnroutedMessageHandler.node_type: _UnroutedMessageHandler()}
        config: dict[str, Any] = self._config | {"handlers": handlers}
        return BasicWorkflowEngine(protocols.Ports(**self._ports), ExecutionConfig(**config))

    def _set_options(self, group: dict[str, Any], **options: object) -> Self:
        group.update(options)
        return self
