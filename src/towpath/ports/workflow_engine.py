"""The public interface of the engine that `WorkflowEngineBuilder` builds."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import batched
from typing import Any, Protocol

from towpath._util.errors import NotFound
from towpath._util.labels import LabelValue, merge_label_updates
from towpath._util.text import check_actor_name, check_group_names, check_name, sanitize_text
from towpath._util.values import to_json_value, to_variables
from towpath.core import triggers
from towpath.core.faults import StaleTrigger
from towpath.core.history import TokenRecord, rebuild_tokens
from towpath.core.instance import WorkflowState
from towpath.core.plan import ExecutionConfig
from towpath.core.triggers import Submit
from towpath.core.view import WorkflowInstance
from towpath.engine.requests import create_instance_id, create_start_trigger, to_start_variables
from towpath.nodes.activities.user_task import Act, check_revision, compute_ticket_revision
from towpath.nodes.activities.wait import ExpireExternal, ResumeExternal, parse_wait_token
from towpath.nodes.events.intermediate import CycleFired
from towpath.ports.definitions import PlanCache
from towpath.ports.dispatch import PendingItemDispatcher
from towpath.ports.lock_scopes import LockScopes, PortRequest
from towpath.ports.protocols import Ports, current_cycle_firing
from towpath.ports.records import decode_record, list_instance_ids
from towpath.ports.steps import StepRunner

_RECOVERY_BATCH_SIZE = 1000


class WorkflowEngine(Protocol):
    """The methods that workers and schedulers call. `BasicWorkflowEngine` documents their arguments and exceptions."""

    async def start(self, definition_id: str, start_node_id: str | None = None, initial_context: Any = None) -> str:
        """Start an instance of `definition_id`, and return its ID."""

    async def on_task_completed(self, instance_id: str, ticket: str, result: Any = None) -> None:
        """Complete a task with `result`."""

    async def on_task_failed(self, instance_id: str, ticket: str, error_code: str, message: str = "") -> None:
        """End a task with the business error `error_code`."""

    async def on_task_escalated(self, instance_id: str, ticket: str, escalation_code: str, message: str = "") -> None:
        """Raise the escalation `escalation_code` from a task."""

    async def on_message_received(self, instance_id: str, ticket: str, payload: Any = None) -> None:
        """Deliver `payload` to a MESSAGE event."""

    async def on_signal_received(self, instance_id: str, ticket: str, payload: Any = None) -> None:
        """Deliver `payload` to a SIGNAL event."""

    async def on_timer_fired(self, instance_id: str, ticket: str) -> None:
        """Fire a timer."""


class BasicWorkflowEngine:
    """Runs instances on the application's ports. Create it with `WorkflowEngineBuilder`.

    A `ticket` is the ID of a node instance, as the dispatcher or the lifecycle hook received it. A method that changes
    an instance returns once the step is saved, except that a call from inside one of that instance's port calls is
    queued and returns at once. It raises the errors of the storage, the log and the lock unchanged, as well as the
    error of a fault that fails the instance.

    Raises:
        NotFound: The instance or its definition does not exist.
        StaleTrigger: The ticket is unknown, already consumed, or belongs to a different kind of wait.
        InvalidValue: A value is not JSON, or exceeds the engine's `Limits`.
        DefinitionReplaced: The registry no longer has the instance's version of the definition.
        MissingCapability: The definition needs a node handler or effect that this engine lacks.
        VersionConflictError: The save retry policy is exhausted.
    """

    def __init__(self, ports: Ports, execution_config: ExecutionConfig) -> None:
        self._ports, self._limits = ports, execution_config.limits
        self._plans = PlanCache(ports.registry, execution_config)
        self._runner = StepRunner(ports, self._plans)
        self._scopes = LockScopes(ports.lock, self._runner.run_queued, lambda ids: self._pending_items.drain(ids))
        self._pending_items: PendingItemDispatcher = PendingItemDispatcher(ports, self._scopes, self._runner)

    async def start(
        self,
        definition_id: str,
        start_node_id: str | None = None,
        initial_context: Any = None,
        *,
        requester: str | None = None,
        beneficiary: str | None = None,
        labels: Mapping[str, LabelValue | None] | None = None,
    ) -> str:
        """Start an instance, run it until it waits or ends, and return its ID.

        Args:
            definition_id: The definition, whose current version the instance keeps.
            start_node_id: The START node, if the definition has several.
            initial_context: The initial variables.
            requester: The actor who requested the instance.
            beneficiary: The actor on whose behalf it runs.
            labels: Names and values that the stored record has as `labels`.
        """
        requester, beneficiary = check_actor_name(requester), check_actor_name(beneficiary)
        version, plan = await self._plans.load_plan(definition_id)
        context, now_ms = to_start_variables(plan, initial_context), self._ports.clock_ms()
        runs_model = not (plan.input and plan.input.is_model_instance(initial_context))
        start = create_start_trigger(
            plan, version, context, now_ms, start_node_id, requester, beneficiary, labels, runs_model=runs_model
        )
        instance_id = create_instance_id(now_ms)
        await self._run_request(PortRequest(instance_id, start, is_new=True))
        return instance_id

    async def on_task_completed(self, instance_id: str, ticket: str, result: Any = None) -> None:
        """Complete the task with `ticket`, and store `result` in its `resultVariable`."""
        completed = triggers.TaskCompleted(ticket, to_json_value(result, "result", self._limits))
        await self._run_request(PortRequest(instance_id, completed))

    async def on_task_failed(self, instance_id: str, ticket: str, error_code: str, message: str = "") -> None:
        """End the task with `ticket` with `error_code` and `message`. An error that nothing catches is a fault."""
        code = check_name(error_code, "an error code")
        await self.trigger(instance_id, triggers.TaskFailed(ticket, code, sanitize_text(message)))

    async def on_task_escalated(self, instance_id: str, ticket: str, escalation_code: str, message: str = "") -> None:
        """Raise `escalation_code` with `message` from the task with `ticket`, for an ESCALATION event to catch."""
        code = check_name(escalation_code, "an escalation code")
        await self.trigger(instance_id, triggers.TaskEscalated(ticket, code, sanitize_text(message)))

    async def on_message_received(self, instance_id: str, ticket: str, payload: Any = None) -> None:
        """Deliver `payload` to the MESSAGE event with `ticket`."""
        payload = to_json_value(payload, "payload", self._limits)
        await self.trigger(instance_id, triggers.MessageReceived(ticket, payload))

    async def on_signal_received(self, instance_id: str, ticket: str, payload: Any = None) -> None:
        """Deliver `payload` to the SIGNAL event with `ticket`."""
        payload = to_json_value(payload, "payload", self._limits)
        await self.trigger(instance_id, triggers.SignalReceived(ticket, payload))

    async def on_timer_fired(self, instance_id: str, ticket: str) -> None:
        """Fire the timer of the TIMER event or WAIT node with `ticket`."""
        firing = current_cycle_firing.get()
        if firing is None or (firing.instance_id, firing.ticket) != (instance_id, ticket):
            await self.trigger(instance_id, triggers.TimerFired(ticket))
            return
        request = PortRequest(instance_id, CycleFired(ticket, firing.slot, firing.next_slot))
        try:
            await self._run_request(request)
        except Exception:
            firing.needs_retry = not request.is_final
            raise

    async def act(
        self,
        instance_id: str,
        ticket: str,
        action: str,
        data: Any = None,
        actor: str | None = None,
        groups: Iterable[str] = (),
        *,
        revision: str | None = None,
        trusted: bool = True,
    ) -> None:
        """Take `action` at the user task with `ticket`. The other arguments are those of `Run.act`.

        Raises:
            ActionRefused: The action is not available to `actor`, or `revision`, from `get_revision`, is outdated.
        """
        data = to_json_value(data, "data", self._limits)
        actor, groups = check_actor_name(actor), check_group_names(groups)
        await self.trigger(instance_id, Act(ticket, action, data, actor, groups, check_revision(revision), trusted))

    async def get_revision(self, instance_id: str, ticket: str) -> str:
        """Return the revision of the variables visible at `ticket`. Call it before you load them for the actor."""
        instance, _ = decode_record(await self._load_record(instance_id))
        return compute_ticket_revision(instance, ticket)

    async def submit(self, instance_id: str, context: Any = None) -> None:
        """Start the DRAFT child `instance_id`, with `context` merged into its variables."""
        await self.trigger(instance_id, Submit(to_variables(context, self._limits)))

    async def resume_from_external(self, token: str, payload: Any = None) -> str:
        """Resolve the WAIT of `token` with `payload`, and return the instance ID. Raises `StaleTrigger` if closed."""
        instance_id, ticket = parse_wait_token(token)
        payload = to_json_value(payload, "payload", self._limits)
        return await self._trigger_external_wait(instance_id, ResumeExternal(ticket, payload))

    async def expire_external_wait(self, token: str) -> str:
        """Take the `onTimeout` action, if any, of the WAIT of `token` now, and return the instance ID."""
        instance_id, ticket = parse_wait_token(token)
        return await self._trigger_external_wait(instance_id, ExpireExternal(ticket))

    async def recover(self, instance_ids: Iterable[str] | None = None) -> list[str]:
        """Deliver the pending commands and outbox events of `instance_ids`, or by default of all instances.

        Returns:
            The IDs of the instances for which a delivery failed. The error handler receives the causes.
        """
        if instance_ids is None:
            instance_ids = await list_instance_ids(self._ports.storage, WorkflowState)
        ids = [instance_ids] if isinstance(instance_ids, str) else [*instance_ids]
        failed_ids: list[str] = []
        for batch in batched(ids, _RECOVERY_BATCH_SIZE, strict=False):
            failed_ids += await self._scopes.deliver_pending_items(batch)
        return [*dict.fromkeys(failed_ids)]

    async def cancel(self, instance_id: str, reason: str | None = None) -> None:
        """Cancel the instance, and record `reason` in its history."""
        await self.trigger(instance_id, triggers.Cancel(reason and sanitize_text(reason)))

    async def retry(self, instance_id: str, node: str | None = None, context: Any = None) -> None:
        """Merge `context` into the variables, and retry the incidents at `node`, or by default all incidents."""
        await self.trigger(instance_id, triggers.RetryIncidents(to_variables(context, self._limits), node))

    async def set_labels(
        self, instance_id: str, labels: Mapping[str, LabelValue | None] | None = None, /, **named: LabelValue | None
    ) -> None:
        """Set `labels` and then `named` on the instance. None removes a label. It raises as `Run.set_labels` does."""
        updates = merge_label_updates(labels, named)
        await self.trigger(instance_id, triggers.SetLabels(updates))

    async def trigger(self, instance_id: str, trigger: triggers.Trigger) -> None:
        """Apply `trigger`, such as one of a custom node type. Its values must already be JSON values."""
        await self._run_request(PortRequest(instance_id, trigger))

    async def tokens(self, instance_id: str) -> dict[str, TokenRecord]:
        """Return the instance's active and completed tokens by ID, rebuilt from the activity log."""
        record = await self._load_record(instance_id)
        tokens = rebuild_tokens(await self._ports.activity_log.list_for_instance(instance_id), record.tokens)
        for token in tokens.values():
            # A step that was retried after a conflict is in the log more than once.
            if len(token.cohorts) > 1:
                token.cohorts = tuple({siblings[0]: siblings for siblings in token.cohorts}.values())
        return tokens

    async def _load_record(self, instance_id: str) -> WorkflowInstance:
        if (record := await self._ports.storage.load(instance_id)) is None:
            raise NotFound(f"there is no instance {instance_id!r}")
        return record

    async def _trigger_external_wait(self, instance_id: str, trigger: triggers.Trigger) -> str:
        request = PortRequest(instance_id, trigger)
        try:
            await self._run_request(request)
        except (NotFound, StaleTrigger) as error:
            if error is not request.rejection:
                raise
            raise StaleTrigger("no open external wait has this token") from None
        return instance_id

    async def _run_request(self, request: PortRequest) -> None:
        if not self._scopes.try_enqueue(request):
            await self._scopes.run_locked(request.instance_id, partial(self._runner.run_step, (request,)))
            if request.error is not None:
                raise request.error
