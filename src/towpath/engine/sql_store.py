"""Loads instances from the cache or the database, and builds the writes that store their changes."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import ClassVar

from towpath._util.errors import StoreError
from towpath.core.changes import Changes
from towpath.core.instance import TERMINAL_STATES
from towpath.core.tokens import Token, WaitKind
from towpath.core.triggers import Start
from towpath.engine.apply import InstanceBatch
from towpath.engine.catalog import Catalog
from towpath.engine.requests import Request
from towpath.storage import instances
from towpath.storage.commands import read_commands
from towpath.storage.database import Database
from towpath.storage.deferrals import build_resumption_rows
from towpath.storage.instances import INSTANCE_VERSION, compute_version_token
from towpath.storage.rows import CachedInstance, build_rows
from towpath.storage.snapshots import decode_instance
from towpath.storage.writes import ConditionalWrite, Precondition

_MAX_SMALL_PARTITION_BYTES = 48_000_000
_BYTES_PER_ENTRY = 2500
_MEMORY_PER_STORED_BYTE = 3
_GROWTH_BYTES = 200
"""Reserved for each entry, so that most steps need not account for it again."""
_MAX_SMALL_ENTRY_BYTES = 1_000_000
_MAX_LARGE_PARTITION_BYTES = 96_000_000
_MIN_LARGE_ENTRY_COUNT = 4
_MAX_UNMEASURED_READS = 4


class _CachePartition:
    def __init__(self, max_bytes: int, min_count: int) -> None:
        self.entries: OrderedDict[str, CachedInstance] = OrderedDict()
        self.free_bytes = max_bytes
        self.min_count = min_count
        """This many entries stay even if they exceed `max_bytes`."""


class InstanceCache:
    """An LRU cache. A stale entry is harmless, because the version check at commit detects it.

    Large instances have their own partition. If small ones evicted them, every batch would have to reread them.
    """

    def __init__(self) -> None:
        self._small = _CachePartition(_MAX_SMALL_PARTITION_BYTES, 1)
        self._large = _CachePartition(_MAX_LARGE_PARTITION_BYTES, _MIN_LARGE_ENTRY_COUNT)

    def get(self, instance_id: str) -> CachedInstance | None:
        return self._small.entries.get(instance_id) or self._large.entries.get(instance_id)

    def put(self, cached: CachedInstance) -> None:
        instance_id = cached.instance.id
        size = _BYTES_PER_ENTRY + _MEMORY_PER_STORED_BYTE * (cached.snapshot_bytes + cached.patch_bytes)
        if size <= cached.memory_bytes <= 2 * size and self._small.entries.get(instance_id) is cached:
            self._small.entries.move_to_end(instance_id)
            return
        self.discard(instance_id)
        size += _GROWTH_BYTES
        partition = self._small if size <= _MAX_SMALL_ENTRY_BYTES else self._large
        partition.entries[instance_id], cached.memory_bytes = cached, size
        partition.free_bytes -= size
        while partition.free_bytes < 0 and len(partition.entries) > partition.min_count:
            partition.free_bytes += partition.entries.popitem(last=False)[1].memory_bytes

    def discard(self, instance_id: str) -> None:
        if cached := self._small.entries.pop(instance_id, None):
            self._small.free_bytes += cached.memory_bytes
        elif cached := self._large.entries.pop(instance_id, None):
            self._large.free_bytes += cached.memory_bytes


@dataclass(slots=True, eq=False)
class SqlInstanceBatch(InstanceBatch):
    cached: CachedInstance | None = None


class _CommandRequest(Request):
    """A stored command. Its row is deleted even if it is rejected, and is read again after a conflict."""

    from_store: ClassVar[bool] = True


class SqlInstanceStore:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self.cache = InstanceCache()
        self._last_position = 0

    def allocate_position(self) -> int:
        """Return a strictly increasing number, which orders rows that are written within one millisecond."""
        self._last_position = max(self._last_position + 1, time.time_ns())
        return self._last_position

    async def load_instances(self, batches: Sequence[SqlInstanceBatch], max_bytes: int) -> list[SqlInstanceBatch]:
        """Set each batch's `instance` and `plan`, or its `failure`. Return the batches that need `load_commands`."""
        now_ms, get_cached = self._database.now_ms(), self.cache.get
        uncached = []
        for batch in batches:
            if cached := get_cached(batch.instance_id):
                _attach_instance(batch, cached, now_ms)
            elif batch.requests[0].retry_count or not isinstance(batch.requests[0].trigger, Start):
                # The first attempt of a `Start` skips the read. If the ID exists, the commit conflicts and is retried.
                uncached.append(batch)
        if len(uncached) > _MAX_UNMEASURED_READS:
            uncached = await self._postpone_large_reads(uncached, max_bytes)
        if uncached:
            results = await self.read([batch.instance_id for batch in uncached])
            for batch in uncached:
                if isinstance(result := results.get(batch.instance_id), CachedInstance):
                    _attach_instance(batch, result, now_ms)
                else:
                    batch.failure = result
        # The `Start` of an instance that does not exist may be a stored command.
        absent = {batch for batch in uncached if not batch.cached}
        return [batch for batch in batches if batch in absent or _must_read_commands(batch)]

    async def load_commands(self, batches: Sequence[SqlInstanceBatch], max_bytes: int) -> None:
        """Add each instance's stored commands to its requests, in the order in which they were accepted."""
        instance_ids = [batch.instance_id for batch in batches]
        commands, truncated_ids = await self._database.read(read_commands(instance_ids, max_bytes))
        requests_by_id: defaultdict[str, list[Request]] = defaultdict(list)
        for instance_id, trigger, accepted_ms, transition_count, deletion in commands:
            requests = requests_by_id[instance_id]
            # The clocks of two hosts may differ, and a child's `Cancel` must never precede its `Start`.
            at_ms = max(accepted_ms, requests[-1].at_ms) if requests else accepted_ms
            requests.append(_CommandRequest(instance_id, trigger, at_ms, deletion, transition_count))
        for batch in batches:
            if batch.instance_id in truncated_ids:
                batch.postpone()  # The batch's own requests must not overtake the unread commands.
            if requests := requests_by_id[batch.instance_id]:
                for request in batch.requests:
                    if request.trigger is None:
                        request.at_ms = max(request.at_ms, requests[-1].at_ms)
                batch.requests[:0] = requests
                if batch.cached:
                    batch.requests.sort(key=attrgetter("at_ms"))

    async def load_start_plan(self, batch: InstanceBatch) -> None:
        """Set `batch.plan` from its first `Start`, if it has one."""
        for request in batch.requests:
            if isinstance(request.trigger, Start):
                origin = request.trigger.origin
                batch.plan = await self._catalog.load_plan(origin.definition_id, origin.definition_version)
                return

    async def read(self, instance_ids: Collection[str]) -> dict[str, CachedInstance | Exception]:
        """Read from the database, bypassing the cache. An instance that is pruned or unreadable maps to its error."""
        results: dict[str, CachedInstance | Exception] = {}
        for row in await self._database.read(instances.read_instances(instance_ids)):
            try:
                results[row.id] = instances.Pruned(row.id) if row.state == instances.PRUNED else await self._decode(row)
            except Exception as error:
                results[row.id] = StoreError(f"instance {row.id!r} cannot be read: {error}")
        return results

    def build_write(
        self,
        batch: SqlInstanceBatch,
        get_lease_id: Callable[[Changes, Token], str | None],
        delivery: ConditionalWrite | None,
    ) -> ConditionalWrite:
        """Combine the version check and rows of `batch` with `delivery` and the conditions of its requests."""
        changes, version_token = batch.changes, None
        if changes and changes.base_version:
            version_token = compute_version_token(changes.instance, changes.base_version)
        preconditions = [Precondition(INSTANCE_VERSION, (batch.instance_id,), version_token)]
        if changes and changes.records:
            if batch.cached is None:
                batch.cached = CachedInstance(changes.plan, changes.instance, changes.instance.state)
            rows = build_rows(changes, batch.cached, get_lease_id, self.allocate_position)
            if changes.plan.missing_capabilities:
                rows += build_resumption_rows(batch.instance_id, self._database.now_ms())
            write = ConditionalWrite(preconditions, rows, changes)
        else:
            write = ConditionalWrite(preconditions, [])
        if delivery:
            write.extend(delivery)
        for request in batch.requests:
            if (condition := request.condition) and (not request.rejection or request.from_store):
                write.preconditions += condition.preconditions
                write.rows += condition.rows
        return write

    def update_cache(self, batches: Sequence[SqlInstanceBatch], unwritten_ids: Container[str]) -> None:
        """After a commit, cache the running instances that it wrote, and evict the others."""
        for batch in batches:
            cached = batch.cached
            if cached and cached.state not in TERMINAL_STATES and batch.instance_id not in unwritten_ids:
                self.cache.put(cached)
            else:
                self.cache.discard(batch.instance_id)

    async def _postpone_large_reads(self, batches: list[SqlInstanceBatch], free_bytes: int) -> list[SqlInstanceBatch]:
        """Return the batches whose instances fit in `free_bytes`."""
        sizes = await self._database.read(instances.measure_instances([batch.instance_id for batch in batches]))
        for batch in batches:
            if size := sizes.get(batch.instance_id):
                if free_bytes <= 0:
                    batch.postpone()
                free_bytes -= size
        return [batch for batch in batches if batch.requests]

    async def _decode(self, row: instances.InstanceRow) -> CachedInstance:
        instance = decode_instance(row.id, row.version, row.state, row.origin, row.snapshots)
        plan = await self._catalog.load_plan(instance.origin.definition_id, instance.origin.definition_version)
        cached = CachedInstance(plan, instance, instance.state, uses_patches=row.uses_patches)
        cached.snapshot_bytes, cached.patch_bytes = len(row.snapshots[0]), sum(map(len, row.snapshots[1:]))
        waits = (token.wait for token in instance.tokens.values())
        cached.has_subscribed_to_signal = any(wait and wait.kind is WaitKind.SIGNAL for wait in waits)
        cached.timer_due_ms, _ = instance.find_next_timer() or (None, None)
        return cached


def _attach_instance(batch: SqlInstanceBatch, cached: CachedInstance, now_ms: int) -> None:
    batch.cached, batch.instance, batch.plan = cached, cached.instance, cached.plan
    if cached.timer_due_ms is not None and cached.timer_due_ms <= now_ms:
        batch.timer_watermark_ms = now_ms


def _must_read_commands(batch: SqlInstanceBatch) -> bool:
    """A wake-up applies commands, and neither a timer nor a call may overtake a signal that was accepted earlier."""
    if batch.timer_watermark_ms or (batch.cached and batch.cached.has_subscribed_to_signal):
        return True
    for request in batch.requests:  # noqa: SIM110 - This runs for every step, and any() costs three times as much.
        if request.trigger is None:
            return True
    return False
