"""A step applies one trigger to one instance and runs until every token waits.

Its invariants:

- A rejected trigger changes nothing.
- Tokens run depth first from a stack, each until it waits. No function recurses over the graph.
- A ticket is derived from the previous ticket, never from a counter, so a recomputed step issues the same tickets.
- A fault stops either one token or the whole instance. Only `handle_fault` makes that choice.
- Each mutation of the instance is recorded in `Changes`, so that a store writes only what changed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from towpath._util.limits import Limits
from towpath._util.text import sanitize_text
from towpath._util.time import Slot
from towpath._util.values import encode_json
from towpath.core.changes import NO_KEYS, Changes, Command, EventNodeDepartureReason as Departure, OutboxEvent, Thrown
from towpath.core.faults import EngineFault, Fault, FaultPolicy, Refused, StaleTrigger, as_fault, summarize_failure
from towpath.core.history import TYPE_CODES, ActivityLogEntryType as Log, Entry, StepRecord
from towpath.core.instance import TERMINAL_STATES, Instance, WorkflowError, WorkflowState
from towpath.core.paths import Target, preserve_variable_types, require_variable
from towpath.core.plan import ExecutionConfig, Plan, PlanEdge, PlanNode
from towpath.core.staged_writes import StagedWrite
from towpath.core.tokens import UNNAMED_WAIT, Incident, Scope, Token, Wait, derive_token_id
from towpath.core.triggers import RunDeferredTokens, TicketTrigger, Trigger, build_child_ended
from towpath.model.nodes import EndNode

CHILD_BYTES = "child_bytes"
"""The key of the handler state that counts what SUBPROCESS nodes hold towards `Limits.local_bytes`."""
_DEFERRAL_KEY = "deferral"
"""The key of the handler state that is set while a `RunDeferredTokens` is pending, so that there is only one."""
_MAX_CONSECUTIVE_DEFERRALS = 20
"""After these a token is in an `ENDLESS_LOOP`. Counting nodes alone would let a loop write gigabytes first."""
_MAX_STEP_ENTRIES = 1_000_000
_MAX_STEP_BYTES = 16_000_000
_BYTES_PER_ENTRY = 60
_MIN_CACHED_BYTES = 1000
_TEXT_AND_CONTAINER_TYPES = frozenset({str, dict, list})
_EMPTY_DIGEST = blake2b(digest_size=16)
"""Copying it is faster than calling the constructor."""
_ENTERED, _COMPLETED = Log.NODE_ENTERED, Log.NODE_COMPLETED
_RUNNING, _WAITING = WorkflowState.RUNNING, WorkflowState.WAITING


# Assigning a field of a `Struct` costs several times as much, and a step assigns many.
@dataclass(slots=True, eq=False)
class Step:
    """The interface through which a `NodeHandler` reads and changes an instance.

    One object runs all the steps of an instance batch. It mutates the instance in place.

    Attributes:
        instance: The instance. Its `notes` hold the handler state that `note` writes.
        now_ms: The time of this step, in milliseconds since the Unix epoch.
    """

    changes: Changes
    instance: Instance
    execution_config: ExecutionConfig
    now_ms: int = 0
    nodes: Mapping[str, PlanNode] = NO_KEYS
    child_plans: Mapping[str, tuple[str, Plan]] = NO_KEYS
    """The current version and plan of each deployed definition in `Plan.child_definition_ids`."""
    transition_count: int = 0
    """The nodes entered since the last external trigger."""
    _runnable: list[Token] = field(default_factory=list)
    _deferred_actions: list[Callable[[], None]] | None = None
    _entries: list[Entry] = field(default_factory=list)
    _values_by_entry: dict[int, dict[str, Any]] | None = None
    _unlogged_variables: dict[str, Any] | None = None
    _step_bytes: int = 0
    is_full: bool = False
    """The step has reached its size budget, and defers the tokens that are still runnable."""
    _sizes: dict[int, tuple[int, Any]] | None = None
    """By `id`, the sizes of large values. Each entry holds its value, so that the `id` is not reused."""

    @property
    def limits(self) -> Limits:
        return self.execution_config.limits

    def apply(self, trigger: Trigger, now_ms: int, transition_count: int = 0) -> None:
        self.now_ms, self.transition_count = now_ms, transition_count
        trigger.apply(self)
        self.run_to_completion()

    def run_to_completion(self) -> None:
        """Run each runnable token until it waits, and append the step's record to `changes`."""
        instance, runnable, nodes = self.instance, self._runnable, self.nodes
        while runnable or self._deferred_actions:
            if self._deferred_actions and not runnable:
                self._deferred_actions.pop()()
                continue
            if self.is_full:
                self._defer_runnable_tokens()
                continue
            token = runnable.pop()
            if token.scope is None or token.scope in instance.scopes:
                self.log(_ENTERED, token)
                if not token.transition_count or self._admit_token(token):
                    self._enter_node(token, nodes[token.position_node_id])
            else:
                self._log_cancellation(token)
        if instance.state is _RUNNING or instance.state is _WAITING:
            if instance.tokens:
                instance.state = _WAITING
            else:
                self.end_instance(WorkflowState.SUCCEEDED)
        if self._unlogged_variables:
            self.log(Log.VARIABLES_SET, None)
        instance.version += 1
        self.changes.written_bytes += _BYTES_PER_ENTRY * len(self._entries)
        record = StepRecord(instance.version, self.now_ms, self._entries, self._values_by_entry, 0, instance.state)
        self.changes.records.append(record)
        self._entries, self._values_by_entry, self._sizes = [], None, None
        self.is_full, self._step_bytes = False, 0

    def derive_id(self, lineage: str, label: str) -> str:
        """Return a 128-bit ID that is the same whenever this step is computed, and unguessable without the seed."""
        digest = _EMPTY_DIGEST.copy()
        digest.update(f"{self.instance.origin.seed}{lineage}{label}".encode())
        return digest.hexdigest()

    def get_source_node_id(self, token: Token) -> str:
        return self.nodes[token.position_node_id].source_id

    # The lifecycle of an instance

    def start_instance(self, context: dict[str, Any], draft: bool = False, event_payload: Any = None) -> None:
        instance = self.instance
        instance.state = _RUNNING
        token = Token(self.derive_id("", "token")[:16], instance.origin.start_node_id, self.derive_id("", "start"))
        token.event_payload = event_payload
        try:
            self.set(None, context)
        except Fault as fault:
            self.handle_fault(token, fault)
            return
        if draft:
            instance.state = WorkflowState.DRAFT
        else:
            self._runnable.append(token)

    def end_instance(
        self, state: WorkflowState, error: WorkflowError | None = None, reason: Departure = Departure.CANCELLED
    ) -> None:
        instance = self.instance
        while self._runnable:
            self._log_cancellation(self._runnable.pop())
        if instance.tokens:
            # Subscriptions go last. Those of the process, or of an activity that faulted on entry, are left by then.
            for token in sorted(instance.tokens.values(), key=lambda token: token.subscription_owner_id is not None):
                if token.ticket in instance.tokens:  # Cancelling a token cancels those that it owns.
                    self.cancel_token(token, reason)
        for scope in reversed(list(instance.scopes.values())):
            self.remove_scope(scope)
        if state is WorkflowState.SUCCEEDED and instance.origin.parent and not self._check_output():
            return
        instance.state, instance.error = state, error
        failure = error and {"code": error.code, "message": self._get_event_message(error)}
        self.emit("instance.completed", "", {"state": state.value, "error": failure})
        for key in list(instance.notes):
            self.note(key, None)
        if ended := build_child_ended(instance):
            self.send_command(*ended)

    def _check_output(self) -> bool:
        """Fault at the last END if an output that the parent requires is absent, so that a retry can supply it."""
        instance, parent = self.instance, self.instance.origin.parent
        if not (parent and parent.requires_output and parent.output):
            return True
        try:
            require_variable(instance.context, parent.output, f"the output for node {parent.node_id!r} of the parent")
        except Fault as fault:
            instance.state = _WAITING
            for _, token_id, node_id, _ in reversed(self._entries):
                if token_id and node_id and isinstance((node := self.nodes[node_id]).model, EndNode):
                    token = Token(token_id, node_id, self.derive_id(str(instance.version), "output"))
                    self.handle_fault(token, fault, len(node.effects))
                    break
            else:
                self.handle_fault(None, fault)
            return False
        return True

    def _get_event_message(self, error: WorkflowError) -> str:
        node = self.nodes.get(error.node_id or "")
        if node and isinstance(node.model, EndNode) and error.message == (node.config.error_message or ""):
            return error.message
        return summarize_failure(error.code, error.node_id)

    # The lifecycle of a node instance

    def _enter_node(self, token: Token, node: PlanNode, completed_effect_count: int = 0) -> None:
        self.transition_count += 1
        runnable_count = len(self._runnable)
        try:
            if self.transition_count > self.changes.plan.max_transitions:
                limit = self.limits.moves_without_trigger
                raise Fault(f"more than {limit:,} nodes passed with no trigger from outside", code="ENDLESS_LOOP")
            if node.effects and node.handler.effects_on_entry and not token.subscription_owner_id:
                for effect in node.effects[completed_effect_count:]:
                    self.set(token, effect(self.variables(token)))
                    completed_effect_count += 1
                self._log_variables_with_last_entry()
            if node.boundary_events and not token.boundary_tickets and not self._subscribe_activity(token, node):
                return
            if node.inputs:
                token.inputs = None
                token.inputs = node.inputs(self.variables(token))
            node.handler.enter(self, token, node)
        except BaseException as error:
            # A handler may raise after it has taken an edge. The successor must not run beside the incident.
            del self._runnable[runnable_count:]
            if token.ticket not in self.instance.tokens:
                token.inputs = None  # A retry computes them again, and they may be what exceeded local_bytes.
            self.handle_fault(token, error, completed_effect_count)

    def _admit_token(self, token: Token) -> bool:
        """Admit the first token of an iteration, or a deferred token. Each has its own transition count."""
        # After an endless loop the count is kept, or each remaining iteration would run the same loop to the limit.
        if self.transition_count <= self.changes.plan.max_transitions:
            self.transition_count = token.transition_count
        token.transition_count = 0
        if len(self._entries) > _MAX_STEP_ENTRIES:
            self.is_full = True
        if len(self.instance.tokens) < self.limits.tokens:
            return True
        cause = f"the instance is at its limit of {self.limits.tokens:,} tokens"
        self.handle_fault(token, Fault(cause, code="TOO_MANY_CHILDREN"))
        return False

    def _subscribe_activity(self, activity: Token, node: PlanNode) -> bool:
        subscriptions = self._create_subscriptions(activity, activity.ticket, node.boundary_events)
        activity.boundary_tickets = tuple(subscription.ticket for subscription in subscriptions)
        return self._enter_subscriptions(activity, subscriptions)

    def _create_subscriptions(self, parent: Token, owner_id: str, events: Sequence[PlanNode]) -> list[Token]:
        return [
            Token(
                derive_token_id(parent, f"@{event.id}"),
                event.id,
                self.derive_id(parent.ticket, f"@{event.id}"),
                parent_token_id=parent.id,
                locals=parent.locals,
                variable_scope_id=parent.variable_scope_id,
                subscription_owner_id=owner_id,
            )
            for event in events
        ]

    def _enter_subscriptions(self, parent: Token, subscriptions: Sequence[Token]) -> bool:
        """Return False if a fault in one of `subscriptions` ended the instance."""
        children = {subscription.id: subscription.position_node_id for subscription in subscriptions}
        self.log(Log.TOKEN_FORKED, parent, {"children": children, "watchers": True})
        for subscription in subscriptions:
            self.log(_ENTERED, subscription)
            self._enter_node(subscription, self.nodes[subscription.position_node_id])
            if self.instance.state in TERMINAL_STATES:
                return False
        return True

    def wait(self, token: Token, wait: Wait = UNNAMED_WAIT, timer: Slot | None = None) -> None:
        """Keep `token` at its node until a trigger names its ticket.

        Args:
            token: The token that the handler received.
            wait: What the token waits for. Only the built-in node types set it.
            timer: When it is due, the handler receives `TimerFired`.
        """
        if token.locals or (token.scope and (wait.data or token.inputs)):
            size = sum(map(self.measure_variables, (wait.payload, token.inputs, token.locals)))
            self.check_local_bytes(size, f"the payload and inputs of node {token.position_node_id!r}")
            if token.ticket not in self.instance.tokens:
                token.local_bytes = size
        token.wait = wait
        if timer:
            self.instance.timers_armed += 1
            token.timer, token.timer_order = timer, self.instance.timers_armed
            token.transition_count = self.transition_count if timer.due_ms <= self.now_ms else 0
        self.add_waiting_token(token)

    def deliver_trigger(self, token: Token, trigger: TicketTrigger) -> None:
        node, runnable_count = self.nodes[token.position_node_id], len(self._runnable)
        try:
            node.handler.trigger(self, token, node, trigger)
        except BaseException as error:
            if isinstance(error, Refused) and not (self._entries or self._unlogged_variables):
                raise
            del self._runnable[runnable_count:]
            self.handle_fault(token, error, len(node.effects))

    def take(self, token: Token, edge: PlanEdge, values: dict[str, Any] | None = None) -> None:
        """Complete the node of `token` and continue over `edge`. The history entry includes the JSON `values`."""
        self.complete_node(token, values)
        self._runnable.append(self.create_successor_token(token, edge))

    def pass_through(self, token: Token, completed_effect_count: int = 0) -> None:
        """Run the effects of a join or boundary event that has fired, and take its edge."""
        node = self.nodes[token.position_node_id]
        try:
            for effect in node.effects[completed_effect_count:]:
                self.set(token, effect(self.variables(token)))
                completed_effect_count += 1
        except BaseException as error:
            self.handle_fault(token, error, completed_effect_count, has_fired=True)
        else:
            self.take(token, node.edges[0])

    def complete_node(self, token: Token, values: dict[str, Any] | None = None) -> None:
        """Complete the node of `token` without taking an edge, and run its completion hooks."""
        self.log(_COMPLETED, token, None, values)
        self.remove_waiting_token(token)
        for hook in self.nodes[token.position_node_id].completion_hooks:
            hook(self, token)

    def create_successor_token(self, token: Token, edge: PlanEdge) -> Token:
        """Return the token for the node instance at the destination of `edge`."""
        counts = token.loop_counts
        if counts and edge.restarts_loops:
            counts = {split: count for split, count in counts.items() if split not in edge.restarts_loops} or None
        ticket = self.derive_id(token.ticket, ">" + edge.id)
        parent_id, scope_id = token.parent_token_id, token.variable_scope_id
        return Token(
            token.id, edge.destination_id, ticket, None, token.scope, parent_id, counts, token.locals, scope_id
        )

    def schedule_tokens(self, tokens: Sequence[Token]) -> None:
        """Make `tokens` runnable. They enter their nodes in this order."""
        self._runnable.extend(reversed(tokens))

    def defer(self, action: Callable[[], None]) -> None:
        """Call `action` within this step, once no token is runnable."""
        self._deferred_actions = _append_item(self._deferred_actions, action)

    def cancel_token(self, token: Token, reason: Departure = Departure.CANCELLED, except_ticket: str = "") -> None:
        """Cancel a waiting token and its boundary events, other than the one with `except_ticket`."""
        node = self.nodes[token.position_node_id]
        try:
            if not token.is_deferred:
                node.handler.withdraw(self, token, node)
        except BaseException as error:
            # A cancellation must succeed, and it leaves no token that could hold an incident.
            self.record_fault(token, error)
        self._log_cancellation(token)
        self.remove_waiting_token(token, reason)
        for ticket in token.boundary_tickets:
            if ticket != except_ticket:
                self.cancel_token(self.instance.tokens[ticket], reason)

    def open_subscriptions(self, token: Token, scope: Scope, start_events: Sequence[PlanNode]) -> bool:
        """Subscribe `scope`, which `token` enters, to `start_events`. Return False if a fault ended the instance."""
        subscriptions = self._create_subscriptions(token, scope.id, start_events)
        scope.subscription_tickets = tuple(subscription.ticket for subscription in subscriptions)
        self.save_scope(scope)
        return self._enter_subscriptions(token, subscriptions)

    def close_boundary_subscriptions(self, activity: Token) -> None:
        for ticket in activity.boundary_tickets:
            self.cancel_token(self.instance.tokens[ticket])

    def close_subscriptions(self, scope: Scope) -> None:
        if tickets := scope.subscription_tickets:
            scope.subscription_tickets = ()
            self.save_scope(scope)
            for subscription in filter(None, map(self.instance.tokens.get, tickets)):
                self.cancel_token(subscription)

    def cancel_scope(self, scope: Scope, keep_open: bool = False) -> None:
        """Cancel the subscriptions, tokens and nested scopes of `scope`. Remove it too, unless `keep_open` is true."""
        self.close_subscriptions(scope)
        scopes, tokens = self.instance.list_descendants(scope)
        for token in tokens:
            self.cancel_token(token)
        for closed_scope in reversed(scopes[1:] if keep_open else scopes):
            self.remove_scope(closed_scope)
        if keep_open:
            for token in self._runnable:
                if token.scope == scope.id:
                    self._log_cancellation(token)
            self._runnable[:] = [token for token in self._runnable if token.scope != scope.id]

    # Faults and incidents

    def handle_fault(
        self, token: Token | None, error: BaseException, completed_effect_count: int = 0, has_fired: bool = False
    ) -> None:
        """Fail the instance or open an incident for `token`, as the `FaultPolicy` says."""
        fault = self.record_fault(token, error)
        message, node_id = sanitize_text(str(fault)), token.position_node_id if token else None
        if self.execution_config.policy is FaultPolicy.FAIL or token is None:
            self.end_instance(WorkflowState.FAILED, WorkflowError(fault.code, message, node_id), Departure.FAILED)
        elif self.instance.state not in TERMINAL_STATES:
            incident = Incident(fault.code, message, self.now_ms, fault.traceback, completed_effect_count, has_fired)
            if token.ticket in self.instance.tokens:
                self.update_token(token, wait=None, timer=None, incident=incident)
            else:
                armed = tuple(ticket for ticket in token.boundary_tickets if ticket in self.instance.tokens)
                self.add_waiting_token(replace(token, wait=None, timer=None, incident=incident, boundary_tickets=armed))
            data = {"nodeID": node_id, "code": fault.code, "message": summarize_failure(fault.code, node_id)}
            self.emit("incident.opened", token.ticket, data)

    def record_fault(self, token: Token | None, error: BaseException) -> Fault:
        """Add `error` to the history and to `changes.faults`, without stopping anything."""
        fault = as_fault(error)
        values = {"message": sanitize_text(str(fault)), "traceback": fault.traceback}
        self.log(Log.FAULT, token, {"type": fault.type.value, "code": fault.code}, values)
        reported = EngineFault(
            type=fault.type,
            instance_id=self.instance.id,
            token_id=token.id if token else None,
            node_id=token.position_node_id if token else None,
            error=(error.__cause__ or error) if error is fault else error,
        )
        self.changes.faults = _append_item(self.changes.faults, reported)
        return fault

    def retry_incident(self, stopped: Token) -> None:
        """Repeat the failed work under a new ticket, so that a late result of the failed attempt is rejected."""
        assert stopped.incident is not None
        incident, node = stopped.incident, self.nodes[stopped.position_node_id]
        self.remove_waiting_token(stopped)
        new_ticket = self.derive_id(stopped.ticket, "retry")
        token = replace(stopped, ticket=new_ticket, first_ticket=stopped.key, incident=None)
        for ticket in token.boundary_tickets:
            self.update_token(self.instance.tokens[ticket], subscription_owner_id=new_ticket)
        if scope := self.instance.scopes.get(token.subscription_owner_id or ""):
            tickets = tuple(new_ticket if ticket == stopped.ticket else ticket for ticket in scope.subscription_tickets)
            scope.subscription_tickets = tickets
            self.save_scope(scope)
        elif token.subscription_owner_id:
            activity = self.instance.tokens[token.subscription_owner_id]
            tickets = tuple(new_ticket if ticket == stopped.ticket else ticket for ticket in activity.boundary_tickets)
            self.update_token(activity, boundary_tickets=tickets)
        if incident.has_fired:
            self.pass_through(token, incident.completed_effect_count)
        else:
            self._enter_node(token, node, incident.completed_effect_count)

    # Variables and handler state

    def variables(self, token: Token) -> dict[str, Any]:
        """Return the variables that are visible to `token`. The caller must not modify them."""
        return self.instance.variables(token)

    def set(self, token: Token | None, updates: dict[str, Any]) -> None:
        """Write all of `updates` or none. The next history entry records them.

        Args:
            token: A variable that a scope around this token declares is written there, and any other to the context.
            updates: JSON values by variable name.

        Raises:
            Fault: The variables would exceed a size limit.
        """
        if not updates:
            return
        instance = self.instance
        staged, is_staged = None, token is not None and bool(token.variable_scope_id or token.locals)
        has_text = False
        for name, value in updates.items():
            if type(name) is Target:
                is_staged = True
            if type(value) in _TEXT_AND_CONTAINER_TYPES:
                has_text = True
        if has_text:
            updates = preserve_variable_types(instance.variables(token) if token else instance.context, updates)
        shared = updates
        if is_staged:
            staged = StagedWrite(instance, token, updates)
            shared, updates = staged.context_updates, {str(name): value for name, value in updates.items()}
        context, size, written_bytes = instance.context, instance.context_bytes, 0
        for name, value in shared.items():
            written_bytes += len(encode_json(value))
            size += -len(encode_json(context[name])) if name in context else len(name)
        if (size := size + written_bytes) > (limit := self.execution_config.limits.value_bytes):
            names = ", ".join(map(repr, updates))
            cause = f"writing {names} takes the context past its limit of {limit:,} bytes"
            raise Fault(cause, code="CONTEXT_TOO_LARGE")
        if staged:
            self._apply_staged_scopes(staged.scopes, updates)
            written_bytes = self.measure_variables(updates)
        instance.context_bytes = size
        context.update(shared)
        self.changes.variables.update(shared)
        self._unlogged_variables = {**self._unlogged_variables, **updates} if self._unlogged_variables else updates
        self.count_written_bytes(written_bytes)
        if staged and token:
            for ticket in filter(instance.tokens.__contains__, staged.locals_by_ticket):
                self.update_token(instance.tokens[ticket], locals=staged.locals_by_ticket[ticket])
            token.locals = staged.locals_by_ticket.get(token.ticket, token.locals)

    def _apply_staged_scopes(self, staged_scopes: list[Scope], updates: dict[str, Any]) -> None:
        changed = []
        for staged in staged_scopes:
            scope = self.instance.scopes[staged.id]
            pairs = [(scope.variables, staged.variables), (scope.overlay, staged.overlay)]
            growth = [self.measure_variables(new) - self.measure_variables(old) for old, new in pairs if old is not new]
            if growth or scope.absent_paths is not staged.absent_paths:
                # A scope that an earlier release stored has no recorded size.
                changed.append((scope, staged, max(sum(growth), -scope.local_bytes)))
        self.check_local_bytes(sum(added_bytes for *_, added_bytes in changed), ", ".join(map(repr, updates)))
        for scope, staged, added_bytes in changed:
            scope.variables, scope.overlay, scope.absent_paths = staged.variables, staged.overlay, staged.absent_paths
            self.resize_scope(scope, added_bytes)

    def store_result(self, token: Token, node: PlanNode, value: Any) -> None:
        """Write the result or payload with which `node` completes, according to its `resultVariable` and mapping."""
        if node.stores_result:
            self.set(token, node.build_updates(value, self.variables(token) if node.map_result else NO_KEYS))

    def note(self, key: str, value: Any) -> None:
        """Store the JSON `value` as handler state in `instance.notes[key]`. None removes the key."""
        if value is None:
            self.instance.notes.pop(key, None)
        else:
            self.instance.notes[key] = value
        self.changes.notes = _put_item(self.changes.notes, key, None)

    # Size limits

    def measure_value(self, value: Any) -> int:
        """Return its size as JSON. A large value that many tokens share is encoded once in a step."""
        if self._sizes and (cached := self._sizes.get(id(value))):
            return cached[0]
        size = len(encode_json(value))
        if size >= _MIN_CACHED_BYTES:
            self._sizes = _put_item(self._sizes, id(value), (size, value))
        return size

    def measure_variables(self, variables: Mapping[str, Any] | None) -> int:
        return sum(len(name) + self.measure_value(value) for name, value in variables.items()) if variables else 0

    def check_local_bytes(self, added_bytes: int, subject: str) -> None:
        """Raise a fault unless the instance may hold `added_bytes` more outside its context."""
        instance, limit = self.instance, self.limits.local_bytes
        if added_bytes > 0 and instance.local_bytes + instance.notes.get(CHILD_BYTES, 0) + added_bytes > limit:
            cause = f"keeping {subject} takes the instance past its limit of {limit:,} bytes (local_bytes)"
            raise Fault(cause, code="CONTEXT_TOO_LARGE")

    def count_written_bytes(self, size: int) -> None:
        """Add `size` to the bytes that this step holds in memory until its commit."""
        self.changes.written_bytes += size
        self._step_bytes += size
        if self._step_bytes > _MAX_STEP_BYTES:
            self.is_full = True

    def _defer_runnable_tokens(self) -> None:
        """Store the runnable tokens in the instance, for a later step to run."""
        penalty = self.limits.moves_without_trigger // _MAX_CONSECUTIVE_DEFERRALS
        for token in self._runnable:
            if token.scope is None or token.scope in self.instance.scopes:
                count = token.transition_count or self.transition_count + penalty
                self.add_waiting_token(replace(token, is_deferred=True, transition_count=count))
        self._runnable.clear()
        self._request_deferred_run()

    def _request_deferred_run(self) -> None:
        if _DEFERRAL_KEY not in self.instance.notes:
            self.note(_DEFERRAL_KEY, True)
            self.send_command(self.instance.id, RunDeferredTokens())

    def run_deferred_tokens(self) -> None:
        if _DEFERRAL_KEY not in self.instance.notes:
            raise StaleTrigger(f"instance {self.instance.id!r} has no deferred tokens")
        self.note(_DEFERRAL_KEY, None)
        tickets = [token.ticket for token in self.instance.tokens.values() if token.is_deferred]

        def run_next_token() -> None:
            # Tokens run one at a time, so that those that this step does not reach are not rewritten.
            if self.is_full:
                self._request_deferred_run()
                return
            token = self.instance.tokens.get(tickets.pop())
            if tickets:
                self.defer(run_next_token)
            if token:
                self.remove_waiting_token(token)
                ticket = self.derive_id(token.ticket, "deferred")
                self._runnable.append(replace(token, ticket=ticket, first_ticket=token.key, is_deferred=False))

        if tickets:
            self.defer(run_next_token)

    # History and output

    def log(
        self, type: Log, token: Token | None, detail: dict[str, Any] | None = None, values: dict[str, Any] | None = None
    ) -> None:
        """Append a history entry. `values` may hold users' data and can be erased. `detail` must hold none."""
        if variables := self._unlogged_variables:
            values = {**values, "variables": variables} if values else {"variables": variables}
            self._unlogged_variables = None
        if values:
            self._values_by_entry = _put_item(self._values_by_entry, len(self._entries), values)
        if token is None:
            self._entries.append((TYPE_CODES[type], None, None, detail))
        else:
            self._entries.append((TYPE_CODES[type], token.id, token.position_node_id, detail))

    def _log_cancellation(self, token: Token) -> None:
        self.log(Log.TOKEN_CANCELED, self.execution_config.strategy.cancel(token), {"ticket": token.ticket})

    def _log_variables_with_last_entry(self) -> None:
        if self._unlogged_variables and self._entries:
            self._values_by_entry = self._values_by_entry or {}
            values = self._values_by_entry.setdefault(len(self._entries) - 1, {})
            values["variables"] = {**values.get("variables", {}), **self._unlogged_variables}
            self._unlogged_variables = None

    def emit(self, type: str, lineage: str, data: dict[str, Any]) -> None:
        """Publish an outbox event with this step's commit.

        Args:
            type: The type of the event.
            lineage: With `type`, it determines the event's ID. Pass `token.ticket`.
            data: The JSON payload, to which `instanceID` and `definitionID` are added.
        """
        instance = self.instance
        data = {"instanceID": instance.id, "definitionID": instance.origin.definition_id, **data}
        event = OutboxEvent(self.derive_id(lineage, type), type, self.now_ms, instance.id, data)
        self.changes.events = _append_item(self.changes.events, event)

    def send_command(self, instance_id: str, trigger: Trigger) -> None:
        command = Command(instance_id, trigger, self.transition_count + 1)
        self.changes.commands = _append_item(self.changes.commands, command)

    def throw(self, *, is_signal: bool, name: str, key: str | None, payload: Any) -> None:
        thrown = Thrown(is_signal, name, key, payload, self.transition_count + 1)
        self.changes.thrown = _append_item(self.changes.thrown, thrown)
        self.count_written_bytes(self.measure_value(payload))

    # The stored tokens and scopes

    def add_waiting_token(self, token: Token) -> None:
        self.instance.put_token(token)
        self.changes.added_tokens[token.ticket] = token

    def update_token(self, token: Token, **fields: Any) -> Token:
        """Replace a waiting token with a copy that has `fields` changed, and return the copy."""
        old_token = self.instance.tokens[token.ticket]
        if token.ticket not in self.changes.added_tokens:
            self.changes.removed_tokens[token.ticket] = old_token
        self.add_waiting_token(new_token := replace(old_token, **fields))
        return new_token

    def remove_waiting_token(self, token: Token, reason: Departure | None = None) -> None:
        if (stored := self.instance.tokens.get(token.ticket)) is not None:
            self.instance.remove_token(stored)
            changes = self.changes
            if changes.added_tokens.pop(token.ticket, None) is None:
                changes.removed_tokens[token.ticket] = stored
            if reason:
                changes.reasons = _put_item(changes.reasons, token.ticket, reason)

    def save_scope(self, scope: Scope) -> None:
        """Add `scope` to the instance, or record that it was modified."""
        if scope.id not in self.instance.scopes:
            self.instance.add_scope(scope)
        self.changes.scopes = _put_item(self.changes.scopes, scope.id, None)

    def resize_scope(self, scope: Scope, added_bytes: int) -> None:
        """`scope` must already belong to the instance."""
        scope.local_bytes += added_bytes
        self.instance.local_bytes += added_bytes
        self.save_scope(scope)

    def remove_scope(self, scope: Scope) -> None:
        self.instance.remove_scope(scope)
        self.changes.scopes = _put_item(self.changes.scopes, scope.id, None)


def create_first_step(plan: Plan, instance: Instance, child_plans: Mapping[str, tuple[str, Plan]] = NO_KEYS) -> Step:
    """Create the first `Step` of an instance batch, with an empty `Changes`."""
    changes = Changes(plan, instance, instance.version, instance.state)
    create_step: Callable[..., Step] = plan.step_factory or Step
    return create_step(changes, instance, plan.execution_config, 0, plan.nodes, child_plans)


def _append_item[T](items: Sequence[T] | None, item: T) -> list[T]:
    """Append to a list that is allocated on first use, and return it."""
    if type(items) is not list:
        return [item]
    items.append(item)
    return items


def _put_item[K, V](mapping: Mapping[K, V] | None, key: K, value: V) -> dict[K, V]:
    """Set a key of a dict that is allocated on first use, and return the dict."""
    if type(mapping) is not dict:
        return {key: value}
    mapping[key] = value
    return mapping
