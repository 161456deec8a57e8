"""`Run`, the handle of one instance, and the reasons why an instance has no result."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from towpath._util.errors import NotFound, TowpathError
from towpath._util.labels import LabelValue, merge_label_updates
from towpath._util.text import check_actor_name, check_group_names, check_name, sanitize_text
from towpath._util.time import to_milliseconds
from towpath._util.values import to_json_value, to_variables
from towpath.app.session import Session
from towpath.core.history import ActivityLogEntry, TokenRecord, rebuild_tokens
from towpath.core.instance import TERMINAL_STATES, Instance, WorkflowState
from towpath.core.triggers import AlreadyStarted, Cancel, RetryIncidents, SetLabels, SetVariables, Submit, Trigger
from towpath.core.view import WorkflowInstance, create_detached_view
from towpath.model.definition import WorkflowDefinition
from towpath.nodes.activities.subprocess import is_join_blocked
from towpath.nodes.activities.user_task import Act, check_revision
from towpath.nodes.events.message_buffer import SendToInstance
from towpath.services.jobs.handlers import Duration
from towpath.services.messaging.router import SendOutcome, Sent
from towpath.services.retention import erase
from towpath.storage import listings
from towpath.storage.instances import list_descendants_with_incidents
from towpath.storage.message_ids import build_identity
from towpath.storage.pending_messages import check_message_id
from towpath.storage.rows import CachedInstance


class RunError(TowpathError):
    """The base of the errors of `run.result()`. `instance` is the instance at that time."""

    def __init__(self, message: str, instance: WorkflowInstance) -> None:
        super().__init__(f"instance {instance.id!r} {message}")
        self.instance = instance


class RunFailed(RunError):
    """The instance has FAILED."""


class RunCancelled(RunError):
    """The instance was CANCELLED."""


class RunBlocked(RunError):
    """The instance has an open incident, and continues after `run.retry()`."""


class Run:
    """The handle of one instance, from `app.start` or `app.run`.

    A method that needs the instance raises `NotFound` if it does not exist. One that changes it raises `Refused` if the
    change does not apply in the current state. `actor` is the user who is recorded in the history.
    """

    __slots__ = ("_get_session", "_queued_input_digest", "created", "id")

    def __init__(
        self, get_session: Callable[[], Session], id: str, created: bool = False, queued_input_digest: str | None = None
    ) -> None:
        self._get_session, self._queued_input_digest = get_session, queued_input_digest
        self.id = id
        self.created = created
        """Whether the `start` call that returned this handle created the instance."""

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    @property
    def queued(self) -> bool:
        """Whether `start` had a `transaction`, in which case a worker creates the instance after the commit."""
        return self._queued_input_digest is not None

    async def instance(self) -> WorkflowInstance:
        """Return a copy of the stored instance."""
        instance = (await self._get_session().read(self.id)).instance
        if self.queued and instance.origin.input_digest != self._queued_input_digest:
            raise AlreadyStarted(self.id, same_input=False)
        return create_detached_view(instance)

    async def definition(self) -> WorkflowDefinition:
        """Return the definition, in the version that this instance runs."""
        return (await self._get_session().read(self.id)).plan.definition

    async def result(self, timeout: Duration | None = None) -> WorkflowInstance:
        """Wait until the instance has SUCCEEDED, and return it.

        Raises:
            RunError: The instance has failed, was cancelled or has an open incident.
            TimeoutError: `timeout` has expired. The instance continues.
        """
        if timeout is None:
            instance = await self._wait_until_finished_or_blocked()
        else:
            try:
                async with asyncio.timeout(to_milliseconds(timeout) / 1000):
                    instance = await self._wait_until_finished_or_blocked()
            except TimeoutError:
                if (current := await self._find_instance()) is None:
                    raise TimeoutError(
                        f"instance {self.id!r} has not started: its transaction has not committed, or no worker runs"
                    ) from None
                instance = current
        if instance.state is WorkflowState.SUCCEEDED:
            return instance
        if instance.state is WorkflowState.CANCELLED:
            raise RunCancelled("was cancelled", instance)
        if error := instance.error:
            raise RunFailed(f"failed with {error.code}{error.message and ': '}{error.message}", instance)
        for incident in instance.incidents:
            raise RunBlocked(f"has an incident at {incident.node_id!r}: {incident.code}: {incident.message}", instance)
        if instance.state is WorkflowState.DRAFT:
            raise TimeoutError(f"instance {self.id!r} is still a DRAFT")
        nodes = sorted({token.position_node_id for token in instance.waiting})
        raise TimeoutError(f"instance {self.id!r} still waits at {', '.join(map(repr, nodes[:10]))}")

    async def history(self) -> list[ActivityLogEntry]:
        """Return all history entries, oldest first."""
        # Reading in pages keeps a long history from blocking other reads.
        return await read_all_pages(self.history_page, limit=listings.HISTORY_BATCH_SIZE)

    async def history_page(self, *, limit: int = 100, cursor: str | None = None) -> listings.Page[ActivityLogEntry]:
        """Return the history entries of the `limit` steps after `cursor`."""
        page = await self._get_session().database.read(listings.list_history(self.id, limit, cursor, backwards=False))
        if not page.items:
            await self.instance()
        return page

    async def tokens(self) -> dict[str, TokenRecord]:
        """Return every live and past token by ID, with its parent and siblings."""
        history = await self.history()
        return rebuild_tokens(history, (await self.instance()).tokens)

    async def jobs(self) -> list[listings.JobStatus]:
        """Return the status of each open job of the instance."""
        return await self._get_session().database.read(listings.list_instance_jobs(self.id))

    async def cancel(self, reason: str | None = None, *, actor: str | None = None) -> None:
        """Cancel the instance with its jobs, timers and subscriptions, and the children that it waits for."""
        await self.trigger(Cancel(reason and sanitize_text(reason), check_actor_name(actor)))

    async def retry(self, node: str | None = None, context: Any = None, *, actor: str | None = None) -> None:
        """Merge `context` into the variables, then retry every open incident, or only those at `node`."""
        await self.trigger(RetryIncidents(self._convert_variables(context), node, None, check_actor_name(actor)))

    async def set_variables(self, variables: Any, *, actor: str | None = None) -> None:
        """Merge `variables` into the instance's variables."""
        await self.trigger(SetVariables(self._convert_variables(variables), check_actor_name(actor)))

    async def set_labels(
        self,
        labels: Mapping[str, LabelValue | None] | None = None,
        /,
        *,
        actor: str | None = None,
        **named: LabelValue | None,
    ) -> None:
        """Set labels, even after the instance has ended. Its other labels, and those of existing children, stay.

        Args:
            labels: The values by name. None removes a label.
            actor: The user who is recorded in the history. To set a label named `actor`, put it in `labels`.
            **named: More labels, which take precedence.

        Raises:
            InvalidValue: A name or value is invalid.
            Refused: The instance would have too many labels.
        """
        updates = merge_label_updates(labels, named)
        await self.trigger(SetLabels(updates, check_actor_name(actor)))

    async def submit(self, context: Any = None) -> None:
        """Start a DRAFT child, with `context` merged into its variables."""
        await self.trigger(Submit(self._convert_variables(context)))

    async def children(self, *, limit: int = 100, cursor: str | None = None) -> listings.Page[listings.InstanceSummary]:
        """Return a page of the child instances."""
        return await self._get_session().database.read(listings.list_children(self.id, limit, cursor))

    async def send(self, name: str, payload: Any = None, *, id: str | None = None) -> Sent:
        """Send a message to this instance only, ignoring correlation keys, and return the outcome.

        A message that no subscription matches is buffered until the instance ends. `id` is as in `App.send`.
        """
        message = SendToInstance(check_name(name, "a message name"), self._convert_value(payload, "payload"))
        identity = build_identity(check_message_id(id), message.name, {"instance": self.id}, message.payload)
        await self._get_session().message_router.trigger_once(self.id, message, identity)
        return Sent(SendOutcome.DELIVERED if message.delivered else SendOutcome.KEPT, (self.id,))

    async def act(
        self,
        ticket: str,
        action: str,
        data: Any = None,
        actor: str | None = None,
        groups: Iterable[str] = (),
        *,
        revision: str | None = None,
        trusted: bool = True,
    ) -> None:
        """Complete a user task (a STATE node) with an action.

        Args:
            ticket: The `ticket` of the inbox item.
            action: One of its `actions`.
            data: A JSON value to submit with the action.
            actor: The user who acts.
            groups: The groups of that user.
            revision: The `revision` of the inbox item that the user saw.
            trusted: If false, `data` may not set variables that belong to other parts of the workflow.

        Raises:
            ActionRefused: The action is unknown, its guard is false, or the user is not authorized.
            VariablesChanged: The variables no longer match `revision`.
        """
        ticket, action = check_name(ticket, "a ticket"), check_name(action, "an action")
        value, actor, groups = self._convert_value(data, "data"), check_actor_name(actor), check_group_names(groups)
        await self.trigger(Act(ticket, action, value, actor, groups, check_revision(revision), trusted))

    async def erase(self) -> int:
        """Erase the user data of this finished instance and its descendants. Return the number of instances."""
        session = self._get_session()
        return await erase(session.database, session.instance_store, await session.read(self.id))

    async def trigger(self, trigger: Trigger) -> None:
        """Apply a trigger whose fields are JSON values, such as one for a custom node type."""
        await self._get_session().writer.call(self.id, trigger)

    def _convert_variables(self, variables: Any) -> dict[str, Any]:
        return to_variables(variables, self._get_session().settings.execution_config.limits)

    def _convert_value(self, value: Any, name: str) -> Any:
        return to_json_value(value, name, self._get_session().settings.execution_config.limits)

    async def _find_instance(self) -> WorkflowInstance | None:
        try:
            return await self.instance()
        except NotFound:
            if self.queued:
                return None
            raise

    async def _wait_until_finished_or_blocked(self) -> WorkflowInstance:
        # A cached instance was live at this process's last commit, so the first read can be skipped.
        cached = self._get_session().instance_store.cache.get(self.id)
        must_read = self.queued or cached is None or cached.instance.incident_count > 0
        while True:
            result_waiters = self._get_session().result_waiters
            waiter = result_waiters.add(self.id)
            try:
                instance = await self._find_instance() if must_read else None
                if instance and (instance.state in TERMINAL_STATES or instance.incidents):
                    return instance
                # Another start may have taken the ID of a queued one, which only the stored instance shows.
                if (committed := await waiter) and not self.queued:
                    return committed
                must_read = True
            finally:
                result_waiters.remove(self.id, waiter)


async def read_all_pages[T](read_page: Callable[..., Awaitable[listings.Page[T]]], **arguments: object) -> list[T]:
    page = await read_page(**arguments, cursor=None)
    items = page.items
    while page.next_cursor:
        page = await read_page(**arguments, cursor=page.next_cursor)
        items += page.items
    return items


async def find_blocking_descendant(session: Session, root_id: str) -> Instance | None:
    """Return a descendant with an open incident that prevents a join at every level up to the root.

    A detached child does not block its parent, nor does a child whose siblings can still satisfy the join.
    """
    if not (ids := await session.database.read(list_descendants_with_incidents(root_id))):
        return None
    # By depth and ID: each blocked instance, and the instance (itself or a descendant) whose incident blocks it.
    levels: defaultdict[int, dict[str, tuple[Instance, Instance]]] = defaultdict(dict)
    for stored in (await session.instance_store.read(ids)).values():
        if (
            isinstance(stored, CachedInstance)
            and stored.instance.incident_count
            and (link := stored.instance.origin.parent)
        ):
            levels[link.depth][stored.instance.id] = stored.instance, stored.instance
    for depth in range(max(levels, default=0), 0, -1):
        causes: defaultdict[tuple[str, str, str], list[Instance]] = defaultdict(list)
        for _, (blocked, cause) in sorted(levels[depth].items()):
            if (link := blocked.origin.parent) and link.key:
                causes[link.instance_id, link.node_id, link.key].append(cause)
        parents = await session.instance_store.read({id for id, _, _ in causes})
        for (id, node_id, key), node_causes in causes.items():
            parent = parents.get(id)
            if isinstance(parent, CachedInstance) and is_join_blocked(
                parent.instance, parent.plan.nodes[node_id], key, len(node_causes)
            ):
                levels[depth - 1].setdefault(id, (parent.instance, node_causes[0]))
    return levels[0][root_id][1] if root_id in levels[0] else None
