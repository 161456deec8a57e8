"""Pruning and erasing. Nothing is ever deleted unless a call or a `Retention` policy asks for it."""

import time
from collections.abc import AsyncIterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import batched
from sys import maxsize

from towpath._util.result_struct import ResultStruct
from towpath._util.time import to_milliseconds
from towpath.core.faults import Refused
from towpath.core.instance import TERMINAL_STATES
from towpath.engine.sql_store import SqlInstanceStore
from towpath.services.jobs.handlers import Duration
from towpath.services.polling import PollingTask
from towpath.storage import retention
from towpath.storage.correlation import delete_buffered_messages
from towpath.storage.database import Database, write_with_retry
from towpath.storage.definitions import list_deployments
from towpath.storage.rows import CachedInstance

_INSTANCE_BATCH_SIZE = 200
_ROW_BATCH_SIZE = 2000
_MAX_INTERVAL_S = 3600
_MIN_PURGE_INTERVAL_S = 60


@dataclass(frozen=True)
class Retention:
    """A policy that deletes each instance tree in which every instance ended at least `older_than` ago."""

    older_than: Duration
    _: KW_ONLY
    refuse_ids_for: Duration = "P30D"
    """How long the IDs of deleted instances, and of equally old messages, stay reserved after the deletion."""

    def __post_init__(self) -> None:
        to_milliseconds(self.older_than), to_milliseconds(self.refuse_ids_for)


class PruneReport(ResultStruct):
    """The numbers of instance trees, instances and messages that a prune deleted, or would delete in a dry run."""

    trees: int = 0
    instances: int = 0
    expired_messages: int = 0


async def prune(database: Database, policy: Retention, dry_run: bool = False) -> PruneReport:
    report = await _delete_old_rows(database, policy, dry_run)
    if not dry_run:
        await database.purge_deleted_data()
    return report


async def _delete_old_rows(database: Database, policy: Retention, dry_run: bool = False) -> PruneReport:
    now_ms, id_reservation_ms = database.now_ms(), to_milliseconds(policy.refuse_ids_for)
    before_ms, report = now_ms - to_milliseconds(policy.older_than), PruneReport()
    async for root_ids in _iterate_ended_roots(database, before_ms):
        trees = await database.read(retention.find_finished_trees(root_ids, before_ms))
        members = [id for tree in trees.values() for id in tree]
        report.trees, report.instances = report.trees + len(trees), report.instances + len(members)
        for batch_ids in batched([] if dry_run else members, _INSTANCE_BATCH_SIZE, strict=False):
            await write_with_retry(
                database, partial(retention.delete_instances, batch_ids, before_ms, now_ms + id_reservation_ms)
            )
    report.expired_messages = await _prune_messages(database, before_ms, dry_run)
    if not dry_run:
        await _prune_message_ids(database, before_ms - id_reservation_ms)
    delete_tombstones = partial(retention.delete_expired_tombstones, now_ms, _ROW_BATCH_SIZE)
    has_more = not dry_run
    while has_more:
        has_more = await write_with_retry(database, delete_tombstones) > 0
    return report


def create_retention_service(database: Database, policy: Retention) -> PollingTask:
    """Every worker can run the service, since deleting a tree twice has no effect."""
    interval_s = min(max(to_milliseconds(policy.older_than) / 10_000, 1), _MAX_INTERVAL_S)
    is_purge_needed, next_purge_s = False, time.monotonic()

    async def apply_policy() -> float:
        nonlocal is_purge_needed, next_purge_s
        is_purge_needed |= await _delete_old_rows(database, policy) != PruneReport()
        if is_purge_needed and time.monotonic() >= next_purge_s:
            next_purge_s = time.monotonic() + _MIN_PURGE_INTERVAL_S
            await database.purge_deleted_data()
            is_purge_needed = False
        return interval_s

    return PollingTask("towpath-retention", "prune", apply_policy, error_delay_s=interval_s)


async def erase(database: Database, instance_store: SqlInstanceStore, root: CachedInstance) -> int:
    """Erase the values of the tree of `root`, and return its number of instances."""
    id, parent = root.instance.id, root.instance.origin.parent
    if parent:
        raise Refused(f"instance {id!r} is a child, and its parents hold its values too: erase {parent.root_id!r}")
    members = (await database.read(retention.find_finished_trees([id], maxsize))).get(id)
    if members is None:
        raise Refused(f"instance {id!r} or one of its children has not ended: cancel it first")
    for batch_ids in batched(members, _INSTANCE_BATCH_SIZE, strict=False):
        instances = []
        for result in (await instance_store.read(batch_ids)).values():
            if isinstance(result, Exception):
                raise result
            instances.append(result.instance)
        await write_with_retry(database, partial(retention.erase_instances, instances, database.now_ms()))
    await database.purge_deleted_data()
    return len(members)


async def _iterate_ended_roots(database: Database, before_ms: int) -> AsyncIterator[list[str]]:
    for deployment in await database.read(list_deployments()):
        for state in TERMINAL_STATES:
            list_roots, after = (
                partial(retention.list_ended_roots, deployment.id, deployment.version, state, before_ms),
                None,
            )
            while roots := await database.read(list_roots(after, _INSTANCE_BATCH_SIZE)):
                yield [root.id for root in roots]
                after = roots[-1]


async def _prune_messages(database: Database, before_ms: int, dry_run: bool) -> int:
    """A retained message stays while it has an instance to start, or a live tree started before it expired."""
    count = after_seq = 0
    oldest_start_ms: int | None = None
    while rows := await database.read(retention.list_message_expiries(after_seq, _ROW_BATCH_SIZE)):
        uids, after_seq = [], rows[-1].seq
        for row in rows:
            if row.expires_ms > before_ms:
                continue
            if row.is_retained:
                if oldest_start_ms is None:
                    oldest_start_ms = await database.read(retention.read_oldest_tree_start())
                if row.has_buffered_start or oldest_start_ms < row.expires_ms:
                    continue
            uids.append((row.uid,))
        if uids and not dry_run:
            await write_with_retry(database, partial(delete_buffered_messages, uids))
        count += len(uids)
    return count


async def _prune_message_ids(database: Database, before_ms: int) -> None:
    after_id = ""
    while rows := await database.read(retention.list_message_id_ages(after_id, _ROW_BATCH_SIZE)):
        after_id = rows[-1].id
        if ids := [row.id for row in rows if row.accepted_ms <= before_ms and not row.is_buffered]:
            await write_with_retry(database, partial(retention.delete_message_ids, ids))
