"""The local worker: it holds one lease, takes jobs from the queue in each group commit, and starts their attempts."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from towpath._util.errors import StoreError
from towpath._util.logs import log
from towpath.core.changes import Changes
from towpath.core.tokens import Token
from towpath.engine.group_commit import GroupCommit
from towpath.services.cluster.presence import RENEWALS_PER_LEASE, OutageDetector
from towpath.services.jobs.admission import Admission, ClaimRequest
from towpath.services.jobs.attempt import AttemptPool, AttemptScheduler
from towpath.services.jobs.isolation import HandlerIsolation
from towpath.services.jobs.queue import ActiveJob, JobQueue
from towpath.services.polling import PollingTask, PollingThread
from towpath.storage import jobs, listings
from towpath.storage.commit import CommitBatch, CommitResult
from towpath.storage.database import Database, Procedure

_MAX_UNSERVED_CHECK_INTERVAL_MS = 2000
_UNSERVED_LOG_INTERVAL_MS = 3_600_000


class Worker:
    """Implements the engine's `JobParticipant`."""

    def __init__(
        self,
        database: Database,
        writer: GroupCommit,
        queue: JobQueue,
        *,
        concurrency: int,
        lease_ms: int,
        isolation: HandlerIsolation,
        scheduler: AttemptScheduler | None,
    ) -> None:
        self._database, self._writer, self._queue, self.tasks = database, writer, queue, queue.tasks
        self.lease_id, self.lease_ms = os.urandom(8).hex(), lease_ms
        self.requirement_set_ids: frozenset[str] = frozenset()
        """The requirement sets that this process satisfies, as of the scheduler's last poll."""
        self._admission = Admission(queue.tasks, concurrency, lease_ms, admits_all=scheduler is not None)
        self.pool = AttemptPool(queue, self._admission, isolation, scheduler, self.lease_id)
        self._outages = OutageDetector(lease_ms)
        self._renewal_interval_s = lease_ms / 1000 / RENEWALS_PER_LEASE
        self._heartbeat = PollingThread(
            "towpath-heartbeat", "renew the worker's lease", self._renew_lease, error_delay_s=self._renewal_interval_s
        )
        self._eager_leases: list[tuple[Changes, ActiveJob, int]] = []
        """The jobs that the commit in progress creates under this worker's lease, each with its slot count."""
        self._claim_request: ClaimRequest | None = None
        self._has_unleased_jobs = False
        self._may_hold_unknown_jobs = False
        """Set after a failed commit, which may have leased jobs that this worker never started."""

    @property
    def is_accepting(self) -> bool:
        return self._admission.is_accepting

    def start(self) -> None:
        self._admission.is_accepting = True
        self._heartbeat.start()

    def stop_accepting(self) -> None:
        self._admission.is_accepting = False

    async def drain(self, deadline_s: float) -> None:
        """Let the running jobs finish until the loop time `deadline_s`, and then cancel them."""
        try:
            await self._writer.wait_for_batch()  # The commit in progress can still lease jobs.
            await self.pool.wait_until_empty(deadline_s)
        finally:
            self._queue.is_open = False
            await self.pool.close()

    async def release_lease(self) -> None:
        await self._heartbeat.close()
        if self._heartbeat.ident:
            with suppress(StoreError):  # If this fails, the lease expires.
                await self._database.write(jobs.release_lease(self.lease_id))
                self._database.notify_workers()

    def _renew_lease(self) -> float:
        self._database.write_blocking(jobs.renew_lease(self._build_lease()))
        self._outages.record_renewal()
        return self._renewal_interval_s

    def _build_lease(self) -> jobs.Lease:
        expires_ms = self._database.now_ms() + self.lease_ms
        expires_ms -= expires_ms % (self.lease_ms // 32)  # SQLite skips the write of a row that has not changed.
        return jobs.Lease(self.lease_id, expires_ms, list(self.tasks) if self._admission.is_accepting else ())

    # Called by the scheduler.

    def update_queue_status(self, statuses: Sequence[jobs.QueueStatus], peer_counts: Counter[str]) -> None:
        self._admission.update_queue_status(statuses, peer_counts)
        if self._may_hold_unknown_jobs or self._queue.has_pending_writes or self._admission.get_claim_request():
            self._writer.request_flush()

    async def release_expired_leases(self, has_expired_lease: bool, now_ms: int) -> bool:
        """Release the jobs of dead workers, unless an outage explains the expiry. Return whether it did."""
        if should_release := self._outages.should_take_over(has_expired_lease):
            await self._database.write(jobs.release_expired_leases(self.lease_id, now_ms))
        return should_release

    async def cancel_lost_attempts(self, started_before_ms: float) -> None:
        """Cancel the attempts whose job another process has cancelled or taken over."""
        running = {
            attempt.job.key: attempt
            for attempt in self.pool.attempts.values()
            if attempt.is_running and not attempt.is_cancelled and attempt.at_ms <= started_before_ms
        }
        if running:
            current_keys = await self._database.read(jobs.select_current_keys(running))
            for key, attempt in running.items():
                if attempt.is_running and key not in current_keys:
                    attempt.cancel()

    # Called by the engine.

    def offer_job(self, changes: Changes, token: Token) -> str | None:
        admission, instance = self._admission, changes.instance
        task = self.tasks.get(token.wait.name) if admission.is_accepting and token.wait else None
        if task and admission.should_lease_eagerly(task, instance.origin.created_ms):
            slot_count = admission.acquire_slots(task, instance, token)
            self._eager_leases.append((changes, ActiveJob(instance.id, token, task.task_type), slot_count))
            return self.lease_id
        self._has_unleased_jobs = True
        return None

    def add_to_commit(self, batch: CommitBatch) -> None:
        self._queue.add_pending_writes(batch)
        request = self._claim_request = self._admission.get_claim_request()
        self._admission.ended_count = 0
        if request:
            claim = self._queue.build_claim(list(self.tasks), *request, self.requirement_set_ids)
            batch.claim = claim._replace(concurrency_limits={}) if self._admission.admits_all else claim
        if request or self._eager_leases:
            batch.lease = self._build_lease()

    async def finish_commit(self, outcome: CommitResult | None, conflicts: Collection[str]) -> None:
        eager_leases, self._eager_leases, now_ms = self._eager_leases, [], self._database.now_ms()
        self._queue.finish_pending_writes(outcome is not None)
        for changes, job, slot_count in eager_leases:
            if outcome is None or job.instance_id in conflicts:
                self._admission.free_slot_count += slot_count
            else:
                self.pool.start_attempt(job, changes.plan, changes.instance, slot_count, now_ms)
        if outcome is None:
            self._may_hold_unknown_jobs = True
            return
        if self._has_unleased_jobs:
            self._has_unleased_jobs = False
            self._queue.notify_jobs_available()
        try:
            if outcome.claimed and self._claim_request:
                await self._start_claimed_jobs(self._claim_request, outcome.claimed)
            if self._may_hold_unknown_jobs:
                running_keys = [attempt.job.key for attempt in self.pool.attempts.values()]
                await self._queue.release_unknown_jobs(self.lease_id, running_keys)
                self._may_hold_unknown_jobs = False
        except StoreError as error:
            self._may_hold_unknown_jobs = True
            log.error("cannot start the claimed jobs, will retry: %s", error)
        self.pool.context_snapshots.clear()

    async def _start_claimed_jobs(self, request: ClaimRequest, result: jobs.ClaimResult) -> None:
        admission = self._admission
        admission.record_claim(request, result.next_instance_created_ms)
        for job, cached in await self._queue.load_claimed_jobs(result):
            if admission.free_slot_count <= 0:
                # Earlier jobs of this claim took several slots each.
                self._queue.schedule_release(jobs.JobRelease(job.key, job.failure_count, self._database.now_ms()))
                continue
            if request.is_quarantined:
                admission.quarantined_ticket = job.token.ticket
            slot_count = admission.acquire_slots(self.tasks[job.task_type], cached.instance, job.token)
            self.pool.start_attempt(job, cached.plan, cached.instance, slot_count, self._database.now_ms())


def create_unserved_job_monitor(database: Database, worker: Worker) -> PollingTask:
    """Log the task types that have ready jobs and no live worker, each at most once an hour."""
    interval_ms = min(worker.lease_ms, _MAX_UNSERVED_CHECK_INTERVAL_MS)
    first_check_ms = database.now_ms() + interval_ms
    next_log_ms_by_type: dict[str, int] = {}

    async def log_unserved_jobs() -> float:
        if (now_ms := database.now_ms()) < first_check_ms:
            return (first_check_ms - now_ms) / 1000
        ignored_types = {name for name, next_log_ms in next_log_ms_by_type.items() if now_ms < next_log_ms}
        ignored_types.update(worker.tasks if worker.is_accepting else ())
        for unserved in await database.read(_find_unserved_jobs(ignored_types, now_ms)):
            # A newer job can belong to a worker that is still starting.
            if unserved.oldest_ms <= now_ms - interval_ms // 2:
                next_log_ms_by_type[unserved.task_type] = now_ms + _UNSERVED_LOG_INTERVAL_MS
                log.warning(
                    "no running worker has a handler for task type %r, so its jobs cannot run (job_count=%d%s)",
                    unserved.task_type,
                    unserved.count,
                    "+" if unserved.capped else "",
                )
        return interval_ms / 1000

    return PollingTask("towpath-unserved", "check for unserved jobs", log_unserved_jobs, error_delay_s=60)


def _find_unserved_jobs(ignored_types: set[str], now_ms: int) -> Procedure[list[listings.UnclaimedJobs]]:
    served_types = yield from jobs.read_remote_task_types(now_ms)
    served_types.update((yield from jobs.count_other_workers("", now_ms)))
    unserved_jobs = []
    for unclaimed in (yield from listings.list_unclaimed_jobs(ignored_types | served_types)):
        # A remote worker that only renews a long job is active too.
        if not (yield from jobs.count_leased_jobs(unclaimed.task_type)):
            unserved_jobs.append(unclaimed)
    return unserved_jobs
