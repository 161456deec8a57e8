"""The job queue: the rules of claims, concurrency limits, quarantine, retries and late results, for every worker.

The local worker adds its claims and writes to the group commit, and its reports are resubmitted until they are stored.
A remote worker's call has its own transaction, and raises `LeaseLost` if the job's fence has changed.

A job whose lease has expired twice may be what crashes its workers. It is quarantined: it is claimed alone, and after
`MAX_EXPIRED_LEASE_COUNT` expiries it becomes an incident.
"""

import asyncio
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from towpath._util.concurrency import BatchLoader
from towpath._util.errors import NotFound, StoreError, TowpathError
from towpath._util.limits import Limits
from towpath._util.logs import log
from towpath._util.text import check_name, sanitize_text
from towpath._util.values import to_json_value
from towpath.core.changes import Changes
from towpath.core.faults import Refused, StaleTrigger
from towpath.core.history import ActivityLogEntryType, create_out_of_band_record, find_cancelled_node_instance
from towpath.core.plan import Plan
from towpath.core.tokens import Token
from towpath.core.triggers import TaskCompleted, TaskEscalated, TaskFailed, TicketTrigger
from towpath.engine.group_commit import GroupCommit
from towpath.engine.requests import Request
from towpath.engine.sql_store import SqlInstanceStore
from towpath.nodes.events.subscriptions import TASK_FAILED
from towpath.services.cluster.delegation import Delegation
from towpath.services.jobs.handlers import Retry, Task
from towpath.storage import jobs, listings
from towpath.storage.commit import CommitBatch, commit
from towpath.storage.database import Database, Row, write_with_retry
from towpath.storage.deferrals import get_requirement_set_id, restrict_jobs
from towpath.storage.instances import compute_version_token
from towpath.storage.jobs import Claim, ClaimResult, JobKey, JobRelease, QueueStatus, build_fence_condition
from towpath.storage.rows import CachedInstance, build_out_of_band_row
from towpath.storage.timers import read_due_times
from towpath.storage.writes import ConditionalWrite, Rows

MAX_EXPIRED_LEASE_COUNT = 4
_UNREADABLE_RETRY_DELAY_MS = 1000
_RESUBMIT_DELAY_S = 0.25
_REMOTE_WORKER_TTL_MS = 300_000
"""How long a remote worker's request for a task type counts as serving it."""
_REMOTE_WORKER_WRITE_INTERVAL_MS = 60_000


class LeaseLost(StaleTrigger):
    """The lease token is invalid, or its job has ended, was cancelled, or its lease has expired."""

    def __init__(self) -> None:
        super().__init__("no job is leased under this token: the job has ended or was cancelled, or the lease expired")


class ActiveJob(Struct, gc=False):
    """A job that is leased to a worker."""

    instance_id: str
    token: Token
    task_type: str
    fence: int = 0
    failure_count: int = 0

    @property
    def key(self) -> JobKey:
        return JobKey(self.instance_id, self.token.ticket, self.fence)

    @property
    def attempt_number(self) -> int:
        return self.failure_count + 1


type LoadedJob = tuple[ActiveJob, CachedInstance]


class ScheduledRetry(NamedTuple):
    release: JobRelease
    history_row: tuple[str, Row]


class JobReport(Request, kw_only=True):
    """A local job's outcome or escalation. After an outage it is submitted again, until it is applied or rejected."""

    queue: JobQueue
    job: ActiveJob
    result: object = None
    """The handler's return value, which history records if `TaskCompleted` is rejected."""
    _has_logged_failure: bool = False

    def finish(self, error: Exception | None, changes: Changes | None) -> None:
        if error is None:
            pass
        elif not isinstance(error, Refused | NotFound):
            if not self._has_logged_failure:
                self._has_logged_failure = True
                log.error("cannot store what a job of instance %r reported, will retry: %s", self.instance_id, error)
            if self.queue.is_open:
                asyncio.get_running_loop().call_later(_RESUBMIT_DELAY_S, self.queue.submit, self)
                return
        elif isinstance(error, Refused) and isinstance(self.trigger, TaskCompleted):
            self.queue.record_late_result(self.job, self.result)
        self.handle_finished()

    def handle_finished(self) -> None:
        """Called once, when the report has been applied, rejected or abandoned."""


class JobQueue:
    def __init__(
        self,
        database: Database,
        store: SqlInstanceStore,
        writer: GroupCommit,
        delegation: Delegation,
        tasks: Mapping[str, Task],
        limits: Limits,
    ) -> None:
        self._database, self._store, self._writer, self._delegation = database, store, writer, delegation
        self.tasks, self.limits = tasks, limits
        self.now_ms, self.submit, self.request_flush = database.now_ms, writer.submit, writer.request_flush
        self.is_open = True
        self.on_retry_scheduled: Callable[[int], None] = lambda due_ms: None
        self._jobs_available = asyncio.Event()
        """It is replaced after it is set, so that a long poll also sees a notification sent during its claim."""
        self._pending_rows: Rows = []
        self._pending_releases: list[JobRelease] = []
        self._rows_in_commit = self._releases_in_commit = 0
        """How many of the pending rows and releases the commit in progress writes."""
        self._status_loader = BatchLoader(self._read_remote_statuses)
        self._release_tasks: set[asyncio.Task[None]] = set()
        self._remote_task_types: set[str] = set()
        self._remote_task_types_expiry_ms = 0

    # Rules for both kinds of worker.

    def build_claim(
        self, task_types: Sequence[str], max_count: int, is_quarantined: bool, set_ids: Collection[str]
    ) -> Claim:
        limits = {name: task.concurrency for name, task in self.tasks.items() if task.concurrency}
        return Claim(task_types, 1 if is_quarantined else max_count, is_quarantined, limits, set_ids)

    def resolve_failure(self, job: ActiveJob, message: str, traceback: str | None) -> ScheduledRetry | TaskFailed:
        """Apply the task type's retry policy to a failed attempt. The caller stores the returned outcome."""
        task, token = self.tasks.get(job.task_type), job.token
        delay_ms = (task.retry if task else Retry()).next_delay_ms(job.attempt_number)
        if delay_ms is None:
            return TaskFailed(token.ticket, TASK_FAILED, message, traceback)
        history_row = self._build_history_row(
            ActivityLogEntryType.ATTEMPT_FAILED,
            job.instance_id,
            (token.id, token.position_node_id),
            {"attempt": job.attempt_number, "retry_in_ms": delay_ms},
            {"message": message, "traceback": traceback},
        )
        return ScheduledRetry(JobRelease(job.key, job.attempt_number, self.now_ms() + delay_ms), history_row)

    @staticmethod
    def build_escalation(ticket: str, code: str, message: str) -> TaskEscalated:
        return TaskEscalated(ticket, check_name(code, "an escalation code"), sanitize_text(message))

    async def report(self, key: JobKey, trigger: TicketTrigger) -> None:
        """Apply `trigger` if the job still has the fence of `key`, and otherwise raise `LeaseLost`."""
        try:
            await self._writer.call(key.instance_id, trigger, build_fence_condition(*key))
        except Refused, NotFound:
            raise LeaseLost from None

    def notify_jobs_available(self) -> None:
        """Wake the other processes and this process's long polls, after a commit has stored unleased jobs."""
        self._database.notify_workers()
        self._jobs_available.set()
        self._jobs_available = asyncio.Event()

    async def _accept_claimed_jobs(
        self, result: ClaimResult, instances: Mapping[str, CachedInstance | Exception], blocked_plans: Container[Plan]
    ) -> tuple[list[LoadedJob], list[JobReport]]:
        """Return the jobs to run, and the incidents of those whose lease expired too often. Release the others."""
        runnable, incidents, restricted = [], [], {}
        for claimed in result.jobs:
            cached = instances.get(claimed.instance_id)
            if not isinstance(cached, CachedInstance):
                # Another process may be able to read the instance.
                log.error("cannot run a job of instance %r, will retry: %s", claimed.instance_id, cached)
                retry_ms = self.now_ms() + _UNREADABLE_RETRY_DELAY_MS
                self.schedule_release(JobRelease(claimed.key, claimed.failure_count, retry_ms))
            elif cached.plan in blocked_plans:
                # The handler could run, but its result could not be applied.
                restricted[claimed.key] = cached.plan.required_capabilities
            elif (token := cached.instance.tokens.get(claimed.ticket)) and token.wait:
                job = ActiveJob(claimed.instance_id, token, token.wait.name, claimed.fence, claimed.failure_count)
                if claimed.expired_lease_count < MAX_EXPIRED_LEASE_COUNT:
                    runnable.append((job, cached))
                else:
                    incidents.append(self._build_lease_incident(job, claimed.expired_lease_count))
        if restricted:
            await write_with_retry(self._database, partial(restrict_jobs, restricted))
            self._database.notify_workers()
        return runnable, incidents

    def _build_lease_incident(self, job: ActiveJob, expired_lease_count: int) -> JobReport:
        message = f"the worker crashed or stalled {expired_lease_count} times in this job, the last two in quarantine"
        trigger = TaskFailed(job.token.ticket, "LEASE_LOST", message, catchable=False)
        return JobReport(job.instance_id, trigger, self.now_ms(), build_fence_condition(*job.key), queue=self, job=job)

    def _build_history_row(
        self,
        type: ActivityLogEntryType,
        instance_id: str,
        node_instance: tuple[str | None, str | None],
        detail: dict[str, object] | None,
        values: dict[str, object],
    ) -> tuple[str, Row]:
        """`node_instance` is a token ID and a node ID."""
        position = self._store.allocate_position()
        record = create_out_of_band_record(type, *node_instance, self.now_ms(), detail, values, position)
        return build_out_of_band_row(instance_id, record)

    # The local worker's side: nothing here waits for the group commit, so it can be called during one.

    @property
    def has_pending_writes(self) -> bool:
        return bool(self._pending_rows)

    def add_pending_row(self, row: tuple[str, Row]) -> None:
        """Write `row` with the next commit that succeeds."""
        self._pending_rows.append(row)

    def schedule_release(self, release: JobRelease) -> None:
        self._pending_releases.append(release)
        self._pending_rows.append(release.build_row())
        self.request_flush()

    def schedule_retry(self, retry: ScheduledRetry) -> None:
        self._pending_rows.append(retry.history_row)
        self.schedule_release(retry.release)

    def record_late_result(self, job: ActiveJob, result: object) -> None:
        """Record in history that the handler did its work, although its result can no longer be applied."""
        values: dict[str, object] = {}
        with suppress(BaseException):  # Conversion runs application code.
            values["result"] = to_json_value(result, "result", self.limits)
        type, node_instance = ActivityLogEntryType.LATE_RESULT, (job.token.id, job.token.position_node_id)
        detail: dict[str, object] = {"attempt": job.attempt_number}
        self._pending_rows.append(self._build_history_row(type, job.instance_id, node_instance, detail, values))
        self.request_flush()

    def add_pending_writes(self, batch: CommitBatch) -> None:
        if self._pending_rows:
            self._rows_in_commit, self._releases_in_commit = len(self._pending_rows), len(self._pending_releases)
            batch.writes.append(ConditionalWrite([], self._pending_rows.copy()))

    def finish_pending_writes(self, is_committed: bool) -> None:
        if is_committed and self._rows_in_commit:
            for release in self._pending_releases[: self._releases_in_commit]:
                self.on_retry_scheduled(release.retry_ms or 0)
            del self._pending_rows[: self._rows_in_commit], self._pending_releases[: self._releases_in_commit]
        self._rows_in_commit = 0

    async def load_claimed_jobs(self, result: ClaimResult) -> list[LoadedJob]:
        """Call it right after the claim's commit, while no cached instance can change."""
        cache = self._store.cache
        instances: dict[str, CachedInstance | Exception] = {
            id: cached
            for id, version_token in result.version_tokens.items()
            if (cached := cache.get(id))
            and compute_version_token(cached.instance, cached.instance.version) == version_token
        }
        if uncached_ids := result.version_tokens.keys() - instances.keys():
            instances |= await self._store.read(uncached_ids)
        blocked_plans = _find_unsupported_plans(instances)
        for loaded in instances.values():
            if isinstance(loaded, CachedInstance) and loaded.plan not in blocked_plans:
                cache.put(loaded)
        runnable, incidents = await self._accept_claimed_jobs(result, instances, blocked_plans)
        for incident in incidents:
            self.submit(incident)
        return runnable

    async def release_unknown_jobs(self, lease_id: str, running_keys: Collection[JobKey]) -> None:
        """After a failed commit, release the jobs that it may have leased to a worker that never started them."""
        known_keys = {*running_keys, *(release.key for release in self._pending_releases)}
        await self._database.write(jobs.release_unknown_jobs(lease_id, known_keys))

    # The remote workers' side.

    async def lease(
        self, task_types: Sequence[str], max_count: int, lease_ms: int, timeout_s: float
    ) -> tuple[list[LoadedJob], int]:
        """Wait up to `timeout_s` for jobs. Return them and the expiry time of their leases."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + timeout_s
        while self.is_open:
            jobs_available = self._jobs_available
            claim_task = asyncio.create_task(self._claim_remote_jobs(task_types, max_count, lease_ms))
            try:
                if leased := await asyncio.shield(claim_task):
                    return leased
            except asyncio.CancelledError:
                # The claim can still commit, and no worker would know its jobs.
                release_task = asyncio.create_task(self._release_abandoned_claim(claim_task))
                self._release_tasks.add(release_task)
                release_task.add_done_callback(self._release_tasks.discard)
                await asyncio.shield(release_task)
                raise
            if (remaining_s := deadline_s - loop.time()) <= 0:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(min(remaining_s, self._database.poll_interval_s)):
                    await jobs_available.wait()
        return [], 0

    async def renew(self, key: JobKey, lease_ms: int) -> int:
        expires_ms = self.now_ms() + lease_ms
        if not await write_with_retry(self._database, partial(jobs.renew_remote_lease, key, expires_ms)):
            raise LeaseLost
        return expires_ms

    async def complete(self, key: JobKey, result: object) -> None:
        value = to_json_value(result, "result", self.limits)
        try:
            await self.report(key, TaskCompleted(key.ticket, value))
        except LeaseLost:
            with suppress(NotFound):
                # If the node instance has completed, the worker is repeating a call whose response it did not get.
                if node_instance := await self._find_unfinished_node_instance(key):
                    type = ActivityLogEntryType.LATE_RESULT
                    row = self._build_history_row(type, key.instance_id, node_instance, None, {"result": value})
                    await self._write(ConditionalWrite([], [row]))
            raise

    async def fail(self, key: JobKey, message: str, traceback: str | None) -> None:
        failure_count = await self._read_failure_count(key)
        token = await self._read_token(key)
        if token is None or token.wait is None:
            raise LeaseLost
        job = ActiveJob(key.instance_id, token, token.wait.name, key.fence, failure_count)
        if isinstance(outcome := self.resolve_failure(job, message, traceback), TaskFailed):
            await self.report(key, outcome)
        else:
            await self._write_release(outcome.release, outcome.history_row)

    async def release(self, key: JobKey) -> None:
        await self._write_release(JobRelease(key, await self._read_failure_count(key), None))

    async def _claim_remote_jobs(
        self, task_types: Sequence[str], max_count: int, lease_ms: int
    ) -> tuple[list[LoadedJob], int] | None:
        await self._record_remote_task_types(task_types)
        statuses, set_ids = await self._status_loader.load(task_types)
        quarantined_types = [status.task_type for status in statuses if status.oldest_quarantined_ms is not None]
        ready_types = [status.task_type for status in statuses if status.oldest_ready_ms is not None]
        for claimed_types, is_quarantined in ((quarantined_types, True), (ready_types, False)):
            while claimed_types:
                lease = jobs.Lease(jobs.REMOTE_LEASE_ID, self.now_ms() + lease_ms)
                claim = self.build_claim(claimed_types, max_count, is_quarantined, set_ids)
                result = await write_with_retry(self._database, partial(jobs.claim_jobs, lease, claim))
                if not result.jobs:
                    break
                if runnable := await self._load_remote_jobs(result, set_ids):
                    return runnable, lease.expires_ms
        return None

    async def _load_remote_jobs(self, result: ClaimResult, set_ids: Collection[str]) -> list[LoadedJob]:
        # The cache is bypassed, since a concurrent commit can be changing its instances.
        instances = await self._store.read(result.version_tokens.keys())
        # A result that this process cannot apply is forwarded, if a live process can.
        blocked_plans = {
            plan
            for plan in _find_unsupported_plans(instances)
            if get_requirement_set_id(plan.required_capabilities) not in set_ids
            and not await self._delegation.has_capable_process(plan.required_capabilities)
        }
        runnable, incidents = await self._accept_claimed_jobs(result, instances, blocked_plans)
        for incident in incidents:
            assert isinstance(incident.trigger, TaskFailed)
            with suppress(LeaseLost):
                await self.report(incident.job.key, incident.trigger)
        return runnable

    async def _read_remote_statuses(
        self, requests: Sequence[Sequence[str]]
    ) -> list[tuple[list[QueueStatus], frozenset[str]]]:
        """For each list of task types, return their statuses and the requirement sets that a live process satisfies."""
        database, now_ms = self._database, self.now_ms()
        # The scheduler does this too, but only in a process that runs jobs.
        retry_ms = (await database.read(read_due_times(jobs.REMOTE_LEASE_ID))).job_retry_ms
        if retry_ms is not None and retry_ms <= now_ms:
            await write_with_retry(database, partial(jobs.release_due_jobs, now_ms))
        set_ids = await self._delegation.read_satisfiable_set_ids()
        statuses = await database.read(jobs.read_queue_status({name for names in requests for name in names}, set_ids))
        statuses_by_type = {status.task_type: status for status in statuses}
        return [([statuses_by_type[name] for name in names], set_ids) for names in requests]

    async def _record_remote_task_types(self, task_types: Collection[str]) -> None:
        """Remote workers have no lease row, so their requests are what shows other processes that they are active."""
        now_ms = self.now_ms()
        if now_ms >= self._remote_task_types_expiry_ms:
            self._remote_task_types.clear()
            self._remote_task_types_expiry_ms = now_ms + _REMOTE_WORKER_WRITE_INTERVAL_MS
        if new_types := set(task_types) - self._remote_task_types:
            self._remote_task_types |= new_types
            with suppress(StoreError):  # The claim that follows reports an outage.
                await self._database.write(
                    jobs.store_remote_task_types(new_types, now_ms, now_ms + _REMOTE_WORKER_TTL_MS)
                )

    async def _release_abandoned_claim(self, claim_task: asyncio.Task[tuple[list[LoadedJob], int] | None]) -> None:
        with suppress(TowpathError):  # If this fails, the leases expire.
            loaded_jobs, _ = await claim_task or ([], 0)
            await asyncio.gather(*(self.release(job.key) for job, _ in loaded_jobs), return_exceptions=True)

    async def _read_failure_count(self, key: JobKey) -> int:
        if (failure_count := await self._database.read(jobs.read_remote_failure_count(key))) is None:
            raise LeaseLost
        return failure_count

    async def _read_token(self, key: JobKey) -> Token | None:
        cached = (await self._store.read([key.instance_id])).get(key.instance_id)
        if isinstance(cached, Exception):
            raise cached
        return cached.instance.tokens.get(key.ticket) if cached else None

    async def _find_unfinished_node_instance(self, key: JobKey) -> tuple[str | None, str | None] | None:
        """Return the token ID and node ID of the job's node instance, if it is still active or was cancelled."""
        if token := await self._read_token(key):
            return token.id, token.position_node_id
        cursor = None
        while True:
            procedure = listings.list_history(key.instance_id, listings.HISTORY_BATCH_SIZE, cursor, backwards=False)
            page = await self._database.read(procedure)
            node_instance = find_cancelled_node_instance(page.items, key.ticket)
            if node_instance or not (cursor := page.next_cursor):
                return node_instance

    async def _write_release(self, release: JobRelease, *history_rows: tuple[str, Row]) -> None:
        write = build_fence_condition(*release.key)
        write.rows += [release.build_row(), *history_rows]
        await self._write(write)
        self.on_retry_scheduled(release.retry_ms or 0)

    async def _write(self, write: ConditionalWrite) -> None:
        if (await write_with_retry(self._database, lambda: commit(CommitBatch([write])))).failed_preconditions:
            raise LeaseLost


def _find_unsupported_plans(instances: Mapping[str, CachedInstance | Exception]) -> set[Plan]:
    """Return the plans that need a capability that this process lacks."""
    plans = {cached.plan for cached in instances.values() if isinstance(cached, CachedInstance)}
    return {plan for plan in plans if plan.missing_capabilities}
