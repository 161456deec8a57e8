"""Polls for work that no commit of this process triggers: timers, retries, commands, ready jobs and expired leases."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from towpath.engine.group_commit import GroupCommit
from towpath.services.cluster.delegation import Delegation
from towpath.services.cluster.forwarding import CallForwarder
from towpath.services.jobs.worker import Worker
from towpath.services.messaging.router import MessageRouter
from towpath.services.polling import PollingTask
from towpath.services.result_waiters import ResultWaiters
from towpath.storage import jobs, timers
from towpath.storage.commands import delete_orphaned_signals
from towpath.storage.database import Database, Procedure
from towpath.storage.deferrals import NEVER_MS, RequirementSet, read_requirement_sets, resume_deferrals

_BATCH_SIZE = 500
"""Due timers and commands are applied in batches, so that calls and jobs are committed between them."""
_MAX_POLL_INTERVAL_S = 1.0
_JOB_SCAN_DELAY_FACTOR = 30
"""A scan for jobs also reads those that are restricted to other processes, so a delay limits its share of the time."""
_MAX_JOB_SCAN_DELAY_S = 1.0


class _WorkStatus(NamedTuple):
    due_times: timers.DueTimes
    queue_statuses: list[jobs.QueueStatus]
    peer_counts: Counter[str]
    requirement_sets: list[RequirementSet]


class Scheduler:
    def __init__(
        self,
        database: Database,
        writer: GroupCommit,
        worker: Worker,
        result_waiters: ResultWaiters,
        message_router: MessageRouter,
        delegation: Delegation,
        forwarder: CallForwarder,
    ) -> None:
        self._database, self._writer, self._worker, self._result_waiters = database, writer, worker, result_waiters
        self._message_router, self._delegation, self._forwarder = message_router, delegation, forwarder
        self.service = PollingTask("towpath-scheduler", "poll for due work", self._poll)
        self._next_job_scan_s = 0.0
        self.next_due_ms: int | None = None
        """When the next timer, retry, message or command is due, as of the last poll."""

    def schedule_poll(self, due_ms: int = 0) -> None:
        """Poll at `due_ms` at the latest, because this process has stored work that is due then."""
        self.service.schedule_poll(max(0, due_ms - self._database.now_ms()) / 1000)

    async def _poll(self) -> float:
        await self._result_waiters.poll_once()
        if self._worker.is_accepting and await self.poll_once():
            return 0
        return min(self._database.poll_interval_s, _MAX_POLL_INTERVAL_S)

    async def poll_once(self, batch_size: int = _BATCH_SIZE) -> bool:
        """Do one batch of each kind of due work. Return whether there was any, in which case there can be more."""
        database, worker = self._database, self._worker
        status = await self._read_status()
        due_times, now_ms = status.due_times, database.now_ms()

        def is_due(due_ms: int | None) -> bool:
            return due_ms is not None and due_ms <= now_ms

        scheduled = [ms for ms in due_times._replace(lease_expiry_ms=None) if ms is not None and ms != NEVER_MS]
        self.next_due_ms = min(scheduled, default=None)
        if not (has_work := is_due(self.next_due_ms)) and self.next_due_ms is not None:
            self.schedule_poll(self.next_due_ms)
        has_work |= await worker.release_expired_leases(is_due(due_times.lease_expiry_ms), now_ms)
        if is_due(due_times.job_retry_ms):
            await database.write(jobs.release_due_jobs(now_ms))
        if status.requirement_sets:  # Deferred work is older than the rest, so it goes first.
            has_work |= await self._run_delegated_work(status.requirement_sets, batch_size)
        if is_due(message_ms := due_times.pending_message_ms):
            await self._message_router.route_pending_messages(batch_size)
        if is_due(due_times.command_ms):
            await self._writer.wake(await database.write(timers.claim_due_commands(database.now_ms(), batch_size)))
            await database.write(delete_orphaned_signals())
        # A timer cannot fire before an earlier message has been routed, so it is not claimed until then.
        if is_due(timer_ms := due_times.timer_ms) and (message_ms is None or message_ms > (timer_ms or 0)):
            await self._writer.wake(await database.write(timers.claim_due_timers(database.now_ms(), batch_size)))
        if is_due(due_times.timer_start_ms):
            await self._message_router.fire_timer_starts(batch_size)
        await worker.cancel_lost_attempts(now_ms - database.poll_interval_s * 1000)
        return has_work

    async def _read_status(self) -> _WorkStatus:
        """Also pass the status of the job queue to the worker, unless the next scan for jobs is delayed."""
        worker, started_s = self._worker, time.monotonic()
        scans_jobs = started_s >= self._next_job_scan_s
        task_types = list(worker.tasks) if scans_jobs else []
        procedure = _read_work_status(worker.lease_id, task_types, worker.requirement_set_ids, self._database.now_ms())
        status = await self._database.read(procedure)
        if scans_jobs:
            worker.update_queue_status(status.queue_statuses, status.peer_counts)
            if len(self._delegation.select_satisfied(status.requirement_sets)) < len(status.requirement_sets):
                delay_s = (time.monotonic() - started_s) * _JOB_SCAN_DELAY_FACTOR
                self._next_job_scan_s = started_s + min(delay_s, _MAX_JOB_SCAN_DELAY_S)
        return status

    async def _run_delegated_work(self, requirement_sets: Sequence[RequirementSet], limit: int) -> bool:
        """Do the work for which other processes lack a capability. Return whether there can be more."""
        database, satisfied_sets = self._database, self._delegation.select_satisfied(requirement_sets)
        set_ids = frozenset(requirement_set.id for requirement_set in satisfied_sets)
        has_more, self._worker.requirement_set_ids = set_ids != self._worker.requirement_set_ids, set_ids
        for requirement_set in satisfied_sets:
            if requirement_set.has_deferrals:
                resumed = await database.write(resume_deferrals(requirement_set.id, database.now_ms(), limit))
                await self._message_router.route_claimed_messages(resumed.pending_messages)
                await self._writer.wake(resumed.instance_ids)
            if requirement_set.has_forwarded_calls:
                await self._forwarder.apply_calls(requirement_set.id, limit)
            has_more |= requirement_set.has_deferrals or requirement_set.has_forwarded_calls
        await self._delegation.log_blocked_work(requirement_sets)
        return has_more


def _read_work_status(
    lease_id: str, task_types: Sequence[str], set_ids: frozenset[str], now_ms: int
) -> Procedure[_WorkStatus]:
    return _WorkStatus(
        (yield from timers.read_due_times(lease_id)),
        (yield from jobs.read_queue_status(task_types, set_ids)),
        (yield from jobs.count_other_workers(lease_id, now_ms)),
        (yield from read_requirement_sets(now_ms)),
    )
