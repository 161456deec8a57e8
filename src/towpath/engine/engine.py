"""The load, apply and commit loop of an `App`.

Calls go one way. The engine calls the store and the participants; a participant may call the store, which calls nobody.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from towpath.core.changes import NO_KEYS, Changes
from towpath.core.faults import StaleTrigger
from towpath.core.plan import MissingCapability
from towpath.core.tokens import Token
from towpath.engine.apply import InstanceBatch, apply_requests
from towpath.engine.catalog import Catalog
from towpath.engine.requests import Request
from towpath.engine.sql_store import SqlInstanceBatch, SqlInstanceStore
from towpath.storage.commit import CommitBatch, CommitResult, commit
from towpath.storage.database import Database, RolledBack
from towpath.storage.writes import ConditionalWrite, Precondition

MAX_BATCH_BYTES = 8_000_000
"""Limits each of a commit's instance reads, command reads and writes. The item that exceeds it is the last."""
_MAX_ROLLBACK_RETRIES = 100
_MAX_SMALL_COMMIT_WRITES = 8


class JobParticipant(Protocol):
    """This process's worker, which adds its leases, retries and claims to each commit."""

    def offer_job(self, changes: Changes, token: Token) -> str | None:
        """Return the lease ID to store with a new job if the worker will run it right after the commit."""

    def add_to_commit(self, batch: CommitBatch) -> None:
        """Add the worker's own writes, lease and claim to `batch`."""

    async def finish_commit(self, outcome: CommitResult | None, conflicts: Collection[str]) -> None:
        """Start the leased jobs. `outcome` is None if the commit failed. No instance changes until this returns."""


class MessageParticipant(Protocol):
    """Message correlation, which orders timers after earlier messages and delivers buffered messages."""

    async def limit_timer_watermarks(self, batches: Sequence[InstanceBatch]) -> None:
        """Lower each `timer_watermark_ms` to the time of the oldest pending message that may reach the instance."""

    async def deliver_buffered_messages(self, batches: Sequence[InstanceBatch]) -> Mapping[str, ConditionalWrite]:
        """Apply buffered messages to new subscriptions. Return, by instance ID, what must commit with those steps."""


class PreconditionFailed(StaleTrigger):
    """A precondition in `Request.condition` no longer holds, for example because a job's lease has expired."""


class Engine:
    job_participant: JobParticipant
    """Set after construction, since the worker submits its requests to this engine."""

    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        store: SqlInstanceStore,
        message_participant: MessageParticipant,
        on_committed: Callable[[Changes], None],
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._store = store
        self._message_participant = message_participant
        self._on_committed = on_committed
        self.on_missing_capability: Callable[[MissingCapability], None] = lambda error: None
        """Called when an instance's stored commands or due timers need another process."""

    async def process(self, requests: Sequence[Request]) -> list[Request]:
        """Apply and commit `requests`, and finish them. Return those to retry, after a conflict or for lack of room."""
        batches_by_id: dict[str, SqlInstanceBatch] = {}
        for request in requests:
            if (batch := batches_by_id.get(request.instance_id)) is None:
                batches_by_id[request.instance_id] = SqlInstanceBatch(request.instance_id, [request])
            else:
                batch.requests.append(request)
        batches = list(batches_by_id.values())
        try:
            await self._load(batches)
            conflicts = await self._commit(await self._apply(batches))
        except Exception as error:
            conflicts = {}
            for batch in batches:
                batch.failure = error
        return self._finish(batches, conflicts)

    async def _load(self, batches: Sequence[SqlInstanceBatch]) -> None:
        if with_commands := await self._store.load_instances(batches, MAX_BATCH_BYTES):
            # Pending messages are read before commands: routing deletes a message and writes its command atomically.
            if with_due_timers := [batch for batch in with_commands if batch.timer_watermark_ms]:
                await self._message_participant.limit_timer_watermarks(with_due_timers)
            await self._store.load_commands(with_commands, MAX_BATCH_BYTES)
        for batch in batches:
            if batch.plan is None and not batch.failure:
                await self._store.load_start_plan(batch)

    async def _apply(self, batches: Sequence[SqlInstanceBatch]) -> list[SqlInstanceBatch]:
        """Return the batches to commit."""
        child_ids = {id for plan in {batch.plan for batch in batches} if plan for id in plan.child_definition_ids}
        child_plans = await self._catalog.load_current_plans(child_ids) if child_ids else NO_KEYS
        applied, free_bytes, now_ms = [], MAX_BATCH_BYTES, self._database.now_ms()
        for batch in batches:
            if free_bytes <= 0:
                batch.postpone()
            if batch.failure or not batch.requests:
                continue
            apply_requests(batch, now_ms, child_plans, free_bytes)
            if batch.changes:
                free_bytes -= batch.changes.written_bytes
            if batch.failure is None:
                applied.append(batch)
            elif isinstance(batch.failure, MissingCapability) and any(
                request.trigger is None or request.from_store for request in batch.requests
            ):
                self.on_missing_capability(batch.failure)
        return applied

    async def _commit(self, batches: Sequence[SqlInstanceBatch]) -> Mapping[str, Sequence[Precondition]]:
        """Return the failed preconditions of each instance that was not written."""
        worker, result = self.job_participant, None
        conflicts: dict[str, Sequence[Precondition]] = {}
        try:
            deliveries: Mapping[str, ConditionalWrite] = {}
            if subscribers := [batch for batch in batches if batch.plan and batch.plan.has_message_subscriptions]:
                deliveries = await self._message_participant.deliver_buffered_messages(subscribers)
            transaction, build_write, offer_job = CommitBatch([]), self._store.build_write, worker.offer_job
            for batch in batches:
                try:
                    write = build_write(batch, offer_job, deliveries.get(batch.instance_id))
                except Exception as error:
                    # A value that cannot be encoded fails only the requests of its own instance.
                    batch.failure, conflicts[batch.instance_id], write = error, (), ConditionalWrite([], [])
                transaction.writes.append(write)
            worker.add_to_commit(transaction)
            if not (transaction.writes or transaction.claim):
                result = CommitResult({})
                return conflicts
            is_small = len(transaction.writes) <= _MAX_SMALL_COMMIT_WRITES
            result = await self._database.write(commit(transaction), is_small)
            conflicts |= {batches[index].instance_id: failed for index, failed in result.failed_preconditions.items()}
            self._store.update_cache(batches, conflicts)
            return conflicts
        except RolledBack:
            if any(request.retry_count >= _MAX_ROLLBACK_RETRIES for batch in batches for request in batch.requests):
                raise
            return dict.fromkeys((batch.instance_id for batch in batches), ())
        finally:
            await worker.finish_commit(result, conflicts)

    def _finish(
        self, batches: Sequence[SqlInstanceBatch], conflicts: Mapping[str, Sequence[Precondition]]
    ) -> list[Request]:
        retries: list[Request] = []
        for batch in batches:
            if batch.failure:
                self._store.cache.discard(batch.instance_id)
                for request in (*batch.requests, *batch.postponed):
                    request.finish(batch.failure, None)
                continue
            if conflicts and batch.instance_id in conflicts:
                self._store.cache.discard(batch.instance_id)
                retries += _resolve_conflict(batch, set(conflicts[batch.instance_id]))
            else:
                changes = batch.changes
                if changes and changes.records:
                    self._on_committed(changes)
                for request in batch.requests:
                    request.finish(request.rejection, changes)
            retries += batch.postponed
        return retries


def _resolve_conflict(batch: InstanceBatch, failed_preconditions: set[Precondition]) -> list[Request]:
    """Fail the requests whose own precondition failed, and return the others. Stored commands are read again."""
    retries = []
    for request in batch.requests:
        request.retry_count += 1
        if request.condition and not failed_preconditions.isdisjoint(request.condition.preconditions):
            message = (
                f"cannot apply {type(request.trigger).__name__} to instance {batch.instance_id!r}: "
                "its job lease has expired, or another process has already applied it"
            )
            request.finish(PreconditionFailed(message), None)
        elif not request.from_store:
            retries.append(request)
    return retries
