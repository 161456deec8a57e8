"""Triggers: the inputs that make an instance take a step.

A queued trigger is stored as JSON under its tag, by default its class name. Tags and field names must not change.
The triggers that parent and child instances send each other are idempotent, except for `ChildRaised`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct, field

from towpath._util.labels import MAX_LABEL_COUNT
from towpath._util.limits import Limits
from towpath._util.stored_json import build_stored_decoder
from towpath.core.faults import Fault, Refused, StaleTrigger
from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.instance import TERMINAL_STATES, Instance, Origin, WorkflowState
from towpath.core.paths import get_variable
from towpath.core.tokens import Token
from towpath.inputs.errors import InvalidInput

QUEUED_KEY = "held"
"""The key of the handler state that marks a DRAFT as a child that its parent has not activated yet."""


class _StepChanges(Protocol):
    @property
    def plan(self) -> Any: ...
    def update_labels(self, updates: Mapping[str, str | None]) -> None: ...


class TriggerTarget(Protocol):
    """The members of `Step` that triggers use. `Step` depends on them, because it sends some."""

    instance: Instance

    @property
    def changes(self) -> _StepChanges: ...
    @property
    def limits(self) -> Limits: ...
    def start_instance(self, context: dict[str, Any], draft: bool = False, event_payload: Any = None) -> None: ...
    def end_instance(self, state: WorkflowState) -> None: ...
    def deliver_trigger(self, token: Token, trigger: TicketTrigger) -> None: ...
    def retry_incident(self, stopped: Token) -> None: ...
    def run_deferred_tokens(self) -> None: ...
    def get_source_node_id(self, token: Token) -> str: ...
    def set(self, token: Token | None, updates: dict[str, Any]) -> None: ...
    def note(self, key: str, value: Any) -> None: ...
    def log(self, type: Log, token: Token | None, *, values: dict[str, Any] | None = None) -> None: ...
    def send_command(self, instance_id: str, trigger: Trigger) -> None: ...
    def measure_value(self, value: Any) -> int: ...
    def count_written_bytes(self, size: int) -> None: ...


class Trigger(Struct, tag=True, omit_defaults=True, gc=False):
    def apply(self, step: TriggerTarget) -> None:
        """Apply the trigger to a `Step`, or raise `Refused` before changing anything."""
        raise NotImplementedError


class AlreadyStarted(Refused):
    """An instance with this ID exists. `same_input` tells whether it was started with the same input."""

    def __init__(self, instance_id: str, same_input: bool) -> None:
        super().__init__(f"instance {instance_id!r} already exists, started with other input or since erased")
        self.same_input = same_input


class Start(Trigger):
    origin: Origin
    context: dict[str, Any]
    draft: bool = False
    is_queued: bool = field(default=False, name="held")
    """The instance is a queued child, which only `ActivateChild` starts."""
    event_payload: Any = None
    """The payload of the message or signal, if the START has a mapping that the first step must apply to it."""
    labels: dict[str, str] | None = None

    def apply(self, step: TriggerTarget) -> None:
        instance = step.instance
        if instance.version:
            raise AlreadyStarted(instance.id, instance.origin.input_digest == self.origin.input_digest)
        if self.is_queued:
            step.note(QUEUED_KEY, True)
        if self.labels:
            _set_labels(step, self.labels)
        step.start_instance(self.context, self.draft, self.event_payload)


class Cancel(Trigger):
    reason: str | None = None
    actor: str | None = None

    def apply(self, step: TriggerTarget) -> None:
        reject_if_ended(step.instance)
        step.log(Log.INSTANCE_CANCELLED, None, values=_omit_none(reason=self.reason, actor=self.actor))
        step.end_instance(WorkflowState.CANCELLED)


class SetVariables(Trigger):
    variables: dict[str, Any]
    actor: str | None = None

    def apply(self, step: TriggerTarget) -> None:
        reject_if_ended(step.instance)
        set_or_reject(step, None, self.variables)
        step.log(Log.VARIABLES_SET, None, values=_omit_none(actor=self.actor))


class SetLabels(Trigger):
    """Sets normalized labels, or removes those whose value is None. It also applies to an instance that has ended."""

    labels: dict[str, str | None]
    actor: str | None = None

    def apply(self, step: TriggerTarget) -> None:
        current = step.instance.labels
        label_count = sum(value is not None for value in (current | self.labels).values())
        # Inherited and computed labels can exceed the limit. Changing or removing one must remain possible.
        if label_count > max(MAX_LABEL_COUNT, len(current)):
            raise Refused(
                f"instance {step.instance.id!r} would have {label_count} labels; the limit is {MAX_LABEL_COUNT}"
            )
        _set_labels(step, self.labels, self.actor)


class RetryIncidents(Trigger):
    """Sets `variables`, then retries the incident with `ticket`, those at `node_id`, or all of them."""

    variables: dict[str, Any]
    node_id: str | None = None
    ticket: str | None = None
    actor: str | None = None

    def apply(self, step: TriggerTarget) -> None:
        tokens = step.instance.tokens
        stopped_tokens = [
            token
            for token in (tokens.values() if self.ticket is None else filter(None, [tokens.get(self.ticket)]))
            if token.incident and self.node_id in (None, token.position_node_id, step.get_source_node_id(token))
        ]
        if not stopped_tokens:
            location = f" at node {self.node_id!r}" if self.node_id else ""
            raise StaleTrigger(f"instance {step.instance.id!r} has no such open incident{location}")
        for token in stopped_tokens:
            set_or_reject(step, token, self.variables)
        for token in stopped_tokens:
            if token.ticket in tokens:
                step.log(Log.INCIDENT_RETRIED, token, values=_omit_none(actor=self.actor))
                step.retry_incident(tokens[token.ticket])


class RunDeferredTokens(Trigger):
    """An instance sends this to itself when a step has reached its size budget with tokens still runnable."""

    def apply(self, step: TriggerTarget) -> None:
        step.run_deferred_tokens()


class TicketTrigger(Trigger):
    """A trigger for the waiting token with `ticket`. The `NodeHandler` of the token's node decides what it means."""

    ticket: str

    def apply(self, step: TriggerTarget) -> None:
        """Pass the trigger to that handler. Raises `StaleTrigger` if no token waits under `ticket`."""
        token = step.instance.tokens.get(self.ticket)
        if token is None or token.wait is None:
            raise StaleTrigger(f"ticket {self.ticket!r} of instance {step.instance.id!r} is consumed or unknown")
        step.deliver_trigger(token, self)


class TaskCompleted(TicketTrigger):
    result: Any = None


class TaskFailed(TicketTrigger):
    code: str
    message: str = ""
    traceback: str | None = None
    catchable: bool = True
    """False if the task could not run at all. That is no business error, so no boundary event catches it."""


class TaskEscalated(TicketTrigger):
    code: str
    message: str = ""


class MessageReceived(TicketTrigger):
    payload: Any = None


class SignalReceived(TicketTrigger):
    payload: Any = None


class TimerFired(TicketTrigger):
    """The timer that was passed to `Step.wait` for the token with `ticket` is due."""


def reject_if_ended(instance: Instance) -> None:
    if instance.state in TERMINAL_STATES:
        raise StaleTrigger(f"instance {instance.id!r} has already ended as {instance.state}")


def set_or_reject(step: TriggerTarget, token: Token | None, variables: dict[str, Any]) -> None:
    """Set a caller's `variables`. If they exceed a limit, reject the call instead of faulting the instance."""
    try:
        step.set(token, variables)
    except Fault as fault:
        raise Refused(str(fault)) from None


def _set_labels(step: TriggerTarget, labels: Mapping[str, str | None], actor: str | None = None) -> None:
    step.changes.update_labels(labels)
    step.log(Log.LABELS_SET, None, values={"labels": labels, **_omit_none(actor=actor)})


def _omit_none(**values: str | None) -> dict[str, str]:
    return {name: value for name, value in values.items() if value is not None}


MAX_ACTIVATION_BYTES = 2_000_000
"""The size of the variables that one commit sends to queued children. The other children follow in later commits."""


class Submit(Trigger):
    """Merges `variables` into a DRAFT and starts it."""

    variables: dict[str, Any]

    def apply(self, step: TriggerTarget) -> None:
        instance = step.instance
        if instance.state is not WorkflowState.DRAFT:
            raise StaleTrigger(f"instance {instance.id!r} is {instance.state}, not a DRAFT")
        if QUEUED_KEY in instance.notes:
            raise StaleTrigger(f"instance {instance.id!r} is queued by its parent's maxParallel")
        if contract := step.changes.plan.input:
            try:
                contract.parse(instance.context | self.variables, keeps_undeclared=True)
            except InvalidInput as error:
                raise Refused(str(error)) from None
        set_or_reject(step, None, self.variables)
        step.start_instance({})


class ActivateChild(Trigger, tag="Release"):
    """Dequeues a queued child. It starts if `submit` is true, and otherwise becomes an ordinary DRAFT."""

    submit: bool
    variables: dict[str, Any] | None = None
    """The variables that it shares with its siblings, if the parent stored one copy instead of one in each draft."""

    def apply(self, step: TriggerTarget) -> None:
        instance = step.instance
        if instance.state is not WorkflowState.DRAFT or QUEUED_KEY not in instance.notes:
            raise StaleTrigger(f"instance {instance.id!r} is not a queued child")
        step.note(QUEUED_KEY, None)
        shared = {name: value for name, value in (self.variables or {}).items() if name not in instance.context}
        step.start_instance(shared, not self.submit)


class ActivateDetachedChildren(Trigger):
    """Activates the queued children of a cancelled `join: none` node, in batches of `MAX_ACTIVATION_BYTES`.

    The parent sends it to itself. It carries the variables, because an instance that has ended keeps no handler state.
    """

    child_ids: list[str]
    activation: ActivateChild = field(name="release")

    def apply(self, step: TriggerTarget) -> None:
        activation_bytes = step.measure_value(self.activation.variables)
        # A commit does at least as much work as it takes to rewrite the remaining IDs.
        count = max(MAX_ACTIVATION_BYTES, step.measure_value(self.child_ids)) // activation_bytes + 1
        for child_id in self.child_ids[:count]:
            step.send_command(child_id, self.activation)
            step.count_written_bytes(activation_bytes)
        if remaining_ids := self.child_ids[count:]:
            step.send_command(step.instance.id, ActivateDetachedChildren(remaining_ids, self.activation))


class _ParentTrigger(TicketTrigger):
    """`ticket` is the `Token.key` of the parent's token, which is stable across retries."""

    def _deliver(self, step: TriggerTarget) -> bool:
        """Return False if the parent's token no longer waits for children."""
        if child_counts := step.instance.notes.get(self.ticket):
            current_ticket, *_ = child_counts
            step.deliver_trigger(step.instance.tokens[current_ticket], self)
        return bool(child_counts)


class ChildEnded(_ParentTrigger):
    index: int
    child_id: str
    state: WorkflowState
    output: Any = None
    code: str | None = None
    message: str = ""

    def apply(self, step: TriggerTarget) -> None:
        if not self._deliver(step):
            raise StaleTrigger(f"instance {step.instance.id!r} no longer waits for child {self.child_id!r}")


def build_child_ended(child: Instance) -> tuple[str, ChildEnded] | None:
    """Return the ID of the parent that awaits the ended `child` and the trigger for it, if there is one."""
    parent, error = child.origin.parent, child.error
    if not (parent and parent.key):
        return None
    ended = ChildEnded(parent.key, parent.index, child.id, child.state)
    if child.state is not WorkflowState.SUCCEEDED:
        ended.code, ended.message = (error.code, error.message) if error else ("CANCELLED", "")
    elif not parent.discards_output:
        ended.output = get_variable(child.context, parent.output, None) if parent.output else dict(child.context)
    return parent.instance_id, ended


class ResendChildEnded(Trigger):
    """Sent to a child when its parent is retried, after the child's output exceeded a limit of the parent."""

    def apply(self, step: TriggerTarget) -> None:
        if step.instance.state not in TERMINAL_STATES or not (ended := build_child_ended(step.instance)):
            raise StaleTrigger(f"instance {step.instance.id!r} is not an awaited child that has ended")
        step.send_command(*ended)


class ActivateQueuedChildren(_ParentTrigger):
    """A parent sends this to itself when a commit has reached `MAX_ACTIVATION_BYTES` with children left to activate."""

    def apply(self, step: TriggerTarget) -> None:
        if not self._deliver(step):
            raise StaleTrigger(f"instance {step.instance.id!r} no longer has queued children at that node")


class ChildRaised(_ParentTrigger):
    """A child threw an error or escalation. Its token waits for `ResumeChild`, because the parent may cancel it."""

    child_id: str
    child_ticket: str
    """Empty if no token waits: a task continues after its escalation."""
    is_error: bool
    code: str
    message: str = ""

    def apply(self, step: TriggerTarget) -> None:
        if not self._deliver(step):
            self.resume_child(step)

    def resume_child(self, step: TriggerTarget) -> None:
        if self.child_ticket:
            step.send_command(self.child_id, ResumeChild(self.child_ticket))


class ResumeChild(TicketTrigger, tag="Proceed"):
    """The parent has handled a `ChildRaised` without cancelling the child."""


_ToChild = Start | ActivateChild | Cancel | ResumeChild | ResendChildEnded
_ToSelf = ActivateQueuedChildren | ActivateDetachedChildren | RunDeferredTokens
StoredTrigger = _ToChild | _ToSelf | ChildEnded | ChildRaised
"""The triggers that a step can send as a command, which a store queues as JSON."""
decode_trigger: Callable[[bytes], StoredTrigger] = build_stored_decoder(StoredTrigger)
