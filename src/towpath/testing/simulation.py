"""Runs one workflow step by step on a fake clock."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from towpath._util.errors import InvalidValue, StoreError, TowpathError
from towpath._util.labels import LabelValue, merge_label_updates, normalize_start_labels
from towpath._util.text import check_group_names, check_name, sanitize_text
from towpath._util.time import add_duration, format_instant, parse_instant_ms, to_milliseconds
from towpath._util.values import to_json_value, to_variables
from towpath.app.app import App
from towpath.app.blocking import Blocking, make_blocking
from towpath.compiler.lowering import DEFAULT_ACTION
from towpath.core.faults import Refused
from towpath.core.history import ActivityLogEntry
from towpath.core.triggers import (
    Cancel,
    RetryIncidents,
    SetLabels,
    Submit,
    TaskCompleted,
    TaskEscalated,
    TaskFailed,
    Trigger,
)
from towpath.core.view import WorkflowInstance
from towpath.formats.drafts import DefinitionSource
from towpath.model.conversion import find_nearest_name
from towpath.model.definition import WorkflowDefinition
from towpath.nodes.activities.user_task import Act, check_revision
from towpath.nodes.activities.wait import ResumeExternal
from towpath.services.jobs.handlers import Duration
from towpath.testing.driver import AppDriver, DatabaseUrl, Driver
from towpath.testing.observation import Observation, build_observation, list_named_tokens

DEFAULT_NOW = "2030-01-01T00:00:00Z"

_StepFunction = Callable[[], Awaitable[None]]


class Simulation:
    """Runs a workflow on the real engine with a fake clock.

    Use it in `async with` and await its methods, or in a plain `with`, where they block. A step method runs the engine
    until it is idle and returns an `Observation`, in which `rejected` is true if the engine rejected the step. It takes
    a `node` ID (`definitionID/nodeID` in a child), and raises `InvalidValue` for an unknown one. `nth` selects among
    several tokens at that node; 0 is the oldest.

    Args:
        app: Provides handlers, effects and node types. The app and its database are not modified.
        db: A database that keeps the run. By default, memory.
        now: The initial time of the fake clock.
        restart: Reopen the database after every step.
        driver: Another engine front end, instead of `app`, `db` and `restart`.
    """

    def __init__(
        self,
        app: App | None = None,
        *,
        db: DatabaseUrl | None = None,
        now: str = DEFAULT_NOW,
        restart: bool = False,
        driver: Driver | None = None,
    ) -> None:
        self.driver: Driver = driver or AppDriver(app, db, restart)
        self.driver.now_ms = parse_instant_ms(now)
        self._is_open = False
        self._blocking_cleanup = ExitStack()
        self._definitions: dict[str, WorkflowDefinition] = {}
        self._tree: list[WorkflowInstance] = []
        self._steps: list[_StepFunction] = []
        self._last_tickets: dict[str, tuple[str, str]] = {}
        """The instance ID and ticket of the last token seen at each node."""

    async def __aenter__(self) -> Self:
        await self.driver.open()
        self._is_open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_open = False
        await self.driver.close()

    def __enter__(self) -> BlockingSimulation:
        if asyncio._get_running_loop():
            raise TowpathError("a plain `with` would block the running event loop: use `async with`")
        with ExitStack() as cleanup:
            runner = cleanup.enter_context(asyncio.Runner())
            runner.run(self.__aenter__())
            cleanup.callback(lambda: runner.run(self.__aexit__()))
            self._blocking_cleanup = cleanup.pop_all()
        return BlockingSimulation(self, runner)

    def __exit__(self, *_: object) -> None:
        self._blocking_cleanup.close()

    @property
    def now(self) -> str:
        """The time of the fake clock, in ISO 8601."""
        return format_instant(self.driver.now_ms)

    async def deploy(self, definition: DefinitionSource) -> WorkflowDefinition:
        """Deploy a definition and return it. Raises `InvalidDefinition` if it has errors."""
        self._require_open()
        deployed = await self.driver.deploy(definition)
        self._definitions[deployed.id] = deployed
        return deployed

    async def start(
        self,
        definition_id: str,
        context: Any = None,
        *,
        at: str | None = None,
        labels: Mapping[str, LabelValue | None] | None = None,
    ) -> Observation:
        """Start an instance with `context` and `labels`, at the START node `at`. Later steps apply to it."""
        self._require_open()
        instance_id = await self.driver.start(definition_id, context, at, normalize_start_labels(labels))
        self._steps, self._last_tickets = [], {}
        return await self._observe(instance_id, rejected=False)

    async def instance(self) -> WorkflowInstance:
        """Return the started instance, including its error and the causes of its incidents."""
        return (await self.driver.read_tree(self._root.id))[0]

    async def history(self) -> list[ActivityLogEntry]:
        """Return the history of the started instance."""
        return await self.driver.read_history(self._root.id)

    async def get_revision(self, node: str, *, nth: int = 0) -> str:
        """Return the current `revision` of the user task at `node`."""
        return await self.driver.get_revision(*self._find_ticket(node, nth))

    # Steps

    async def complete(self, node: str, result: Any = None, *, nth: int = 0) -> Observation:
        """Complete the task at `node` with `result`."""
        value = to_json_value(result, "result", self.driver.limits)
        return await self.trigger(node, lambda ticket: TaskCompleted(ticket, value), nth=nth)

    async def fail(self, node: str, error_code: str, message: str = "", *, nth: int = 0) -> Observation:
        """Fail the task at `node` with the business error `error_code`."""
        code = check_name(error_code, "an error code")
        return await self.trigger(node, lambda ticket: TaskFailed(ticket, code, sanitize_text(message)), nth=nth)

    async def escalate(self, node: str, escalation_code: str, *, nth: int = 0) -> Observation:
        """Raise an escalation from the task at `node`."""
        code = check_name(escalation_code, "an escalation code")
        return await self.trigger(node, lambda ticket: TaskEscalated(ticket, code), nth=nth)

    async def act(
        self,
        node: str,
        action: str = DEFAULT_ACTION,
        data: Any = None,
        actor: str | None = None,
        groups: Iterable[str] = (),
        *,
        nth: int = 0,
        revision: str | None = None,
        trusted: bool = True,
    ) -> Observation:
        """Complete the user task at `node`. The other arguments are those of `Run.act`."""
        check_revision(revision)
        value, names = to_json_value(data, "data", self.driver.limits), check_group_names(groups)
        return await self.trigger(
            node, lambda ticket: Act(ticket, action, value, actor, names, revision, trusted), nth=nth
        )

    async def resume(self, node: str, payload: Any = None, *, nth: int = 0) -> Observation:
        """Resume the WAIT at `node` with `payload`."""
        value = to_json_value(payload, "payload", self.driver.limits)
        return await self.trigger(node, lambda ticket: ResumeExternal(ticket, value), nth=nth)

    async def message(
        self, name: str, *, key: str | int | None = None, payload: Any = None, id: str | None = None
    ) -> Observation:
        """Send a message, as `App.send` does."""
        return await self._run_step(lambda: self.driver.send(name, key, payload, id))

    async def signal(self, name: str, payload: Any = None) -> Observation:
        """Broadcast a signal, as `App.signal` does."""
        return await self._run_step(lambda: self.driver.signal(name, payload))

    async def submit(self, definition_id: str) -> Observation:
        """Submit the oldest DRAFT child of the definition `definition_id`."""
        drafts = (child for child in self._tree if child.definition_id == definition_id and child.state == "DRAFT")
        instance_id = next(drafts, self._root).id
        return await self._run_step(lambda: self.driver.trigger(instance_id, Submit({})))

    async def retry(self, node: str, context: Any = None, *, nth: int = 0) -> Observation:
        """Retry the incident at `node`, with `context` merged into the variables."""
        variables = to_variables(context, self.driver.limits)
        instance_id, ticket = self._find_ticket(node, nth, has_incident=True)
        return await self._run_step(lambda: self.driver.trigger(instance_id, RetryIncidents(variables, ticket=ticket)))

    async def set_labels(
        self, labels: Mapping[str, LabelValue | None] | None = None, /, **named: LabelValue | None
    ) -> Observation:
        """Set `labels` and then `named` on the started instance, as `Run.set_labels` does."""
        instance_id = self._root.id
        updates = merge_label_updates(labels, named)
        return await self._run_step(lambda: self.driver.trigger(instance_id, SetLabels(updates)))

    async def cancel(self) -> Observation:
        """Cancel the started instance."""
        instance_id = self._root.id
        return await self._run_step(lambda: self.driver.trigger(instance_id, Cancel()))

    async def advance(self, duration: Duration) -> Observation:
        """Advance the clock by `duration`. Each timer and retry fires at its own due time."""
        self._compute_time_after(duration)
        return await self._run_step(lambda: self._advance_to(self._compute_time_after(duration)))

    async def again(self, number: int) -> Observation:
        """Repeat step `number` (counted from 1) with its original ticket."""
        if not 1 <= number <= len(self._steps):
            raise InvalidValue(f"there is no step {number} to repeat; {len(self._steps)} have been taken")
        return await self._run_step(self._steps[number - 1])

    async def trigger(self, node: str, for_ticket: Callable[[str], Trigger], *, nth: int = 0) -> Observation:
        """Apply `for_ticket(ticket)` to a token at `node`, such as a trigger of a custom node type."""
        instance_id, ticket = self._find_ticket(node, nth)
        trigger = for_ticket(ticket)
        return await self._run_step(lambda: self.driver.trigger(instance_id, trigger))

    def _require_open(self) -> None:
        if not self._is_open:
            raise TowpathError("the simulation is not open: use it inside `with` or `async with`")

    @property
    def _root(self) -> WorkflowInstance:
        self._require_open()
        if not self._tree:
            raise TowpathError("the simulation has no instance: call start() first")
        return self._tree[0]

    async def _run_step(self, apply_step: _StepFunction) -> Observation:
        instance_id, rejected = self._root.id, False
        try:
            await apply_step()
        except Refused:
            rejected = True
        self._steps.append(apply_step)
        return await self._observe(instance_id, rejected)

    async def _observe(self, instance_id: str, rejected: bool) -> Observation:
        await self.driver.run_until_idle()
        await self.driver.end_step()
        self._tree = await self.driver.read_tree(instance_id)
        for node, instance, token in list_named_tokens(self._tree, self._definitions):
            self._last_tickets[node] = instance.id, token.ticket
        return build_observation(self._tree, self._definitions, rejected)

    def _find_ticket(self, node: str, nth: int, has_incident: bool = False) -> tuple[str, str]:
        """Return an instance ID and a ticket. Without a live token, it is a ticket that the engine rejects."""
        if nth < 0:
            raise InvalidValue(f"nth counts from 0, the oldest ticket; got {nth}")
        live_tickets = [
            (instance.id, token.ticket)
            for name, instance, token in list_named_tokens(self._tree, self._definitions)
            if name == node and (token.incident if has_incident else token.wait)
        ]
        if nth < len(live_tickets):
            return live_tickets[nth]
        if node not in self._last_tickets:
            self._require_node(node)
        elif not live_tickets:
            return self._last_tickets[node]
        return self._root.id, "none"

    def _require_node(self, node: str) -> None:
        started_id = self._root.definition_id
        node_names = [f"{id}/{node_id}" for id, definition in self._definitions.items() for node_id in definition.nodes]
        if started_id in self._definitions:
            node_names += self._definitions[started_id].nodes
        if node not in node_names:
            nearest = find_nearest_name(node, node_names)
            raise InvalidValue(f"there is no node {node!r}" + (f"; did you mean {nearest!r}?" if nearest else ""))

    def _compute_time_after(self, duration: Duration) -> int:
        now_ms = self.driver.now_ms
        return add_duration(now_ms, duration) if isinstance(duration, str) else now_ms + to_milliseconds(duration)

    async def _advance_to(self, target_ms: int) -> None:
        driver = self.driver
        while (due_ms := await driver.run_until_idle()) is not None and due_ms <= target_ms:
            if due_ms <= driver.now_ms:
                raise StoreError(f"the work due at {format_instant(due_ms)} keeps failing; the log has the cause")
            driver.now_ms = due_ms
        driver.now_ms = max(driver.now_ms, target_ms)


class BlockingSimulation(Blocking[Simulation]):
    """The blocking form of `Simulation`, which a plain `with` provides."""

    def __init__(self, simulation: Simulation, runner: asyncio.Runner) -> None:
        def call(method: Callable[..., Coroutine[Any, Any, object]], /, *args: object, **kwargs: object) -> object:
            simulation._require_open()
            return runner.run(method(*args, **kwargs))

        super().__init__(simulation, call)
        self.driver = simulation.driver

    @property
    def now(self) -> str:
        """See `Simulation.now`."""
        return self._target.now

    deploy = make_blocking(Simulation.deploy)
    start = make_blocking(Simulation.start)
    instance = make_blocking(Simulation.instance)
    history = make_blocking(Simulation.history)
    get_revision = make_blocking(Simulation.get_revision)
    complete = make_blocking(Simulation.complete)
    fail = make_blocking(Simulation.fail)
    escalate = make_blocking(Simulation.escalate)
    act = make_blocking(Simulation.act)
    resume = make_blocking(Simulation.resume)
    message = make_blocking(Simulation.message)
    signal = make_blocking(Simulation.signal)
    submit = make_blocking(Simulation.submit)
    retry = make_blocking(Simulation.retry)
    cancel = make_blocking(Simulation.cancel)
    set_labels = make_blocking(Simulation.set_labels)
    advance = make_blocking(Simulation.advance)
    again = make_blocking(Simulation.again)
    trigger = make_blocking(Simulation.trigger)
