"""The repository of jobs and of the workers' leases.

A job's fence increases whenever the job is claimed or released, so a write that names an old fence has no effect.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from towpath._util.values import decode_json, encode_json
from towpath.storage.database import Procedure, Row, query
from towpath.storage.instances import measure_instances, read_version_tokens
from towpath.storage.writes import Check, ConditionalWrite, Precondition

REMOTE_LEASE_ID = "remote"
"""The lease of every job that a remote worker holds. It has no row, and expires at the job's own `retry_ms`."""

_JOB_FENCE = Check("read_job_fences")
_MAX_CLAIM_BYTES = 32_000_000
"""Limits the stored size of the instances that a worker reads for one claim. The one that exceeds it is the last."""
_MAX_UNMEASURED_INSTANCES = 4
_TASK_TYPES_PREFIX = b"2"
"""Release 0.1.0 cannot parse it, so its poller fails before it claims timers or commands that it cannot apply."""


class Lease(NamedTuple):
    id: str
    expires_ms: int
    task_types: Sequence[str] = ()
    """The task types that the worker accepts, so that busy workers can leave jobs to it."""


class Claim(NamedTuple):
    task_types: Sequence[str]
    max_count: int
    is_quarantined: bool
    """Whether to claim only quarantined jobs, or only the others."""
    concurrency_limits: Mapping[str, int]
    """By task type, the maximum number of leased jobs over all workers."""
    requirement_set_ids: Collection[str]
    """The requirement sets whose restricted jobs can be claimed too."""


class JobKey(NamedTuple):
    """Identifies one lease of one job."""

    instance_id: str
    ticket: str
    fence: int


class JobRelease(NamedTuple):
    key: JobKey
    failure_count: int
    retry_ms: int | None
    """When the job becomes ready again. None means immediately."""

    def build_row(self) -> tuple[str, Row]:
        return "reschedule_jobs", (*self.key, self.failure_count, self.retry_ms)


class ClaimedJob(Struct, gc=False):
    instance_created_ms: int
    instance_id: str
    ticket: str
    fence: int
    failure_count: int
    expired_lease_count: int

    @property
    def key(self) -> JobKey:
        return JobKey(self.instance_id, self.ticket, self.fence)


class ClaimResult(NamedTuple):
    jobs: list[ClaimedJob]
    version_tokens: dict[str, int]
    """By ID, the current version token of each job's instance."""
    next_instance_created_ms: int | None
    """The creation time of the instance of the first job that remains ready."""


class QueueStatus(NamedTuple):
    """For one task type, the creation times of the oldest instances that have a ready or a quarantined job."""

    task_type: str
    oldest_ready_ms: int | None
    oldest_quarantined_ms: int | None


def build_fence_condition(instance_id: str, ticket: str, fence: int) -> ConditionalWrite:
    return ConditionalWrite([Precondition(_JOB_FENCE, (instance_id, ticket), fence)], [])


def build_thread_slot_insertion(key: JobKey, task_type: str, lease_id: str) -> tuple[str, Row]:
    return "insert_thread_slots", (*key, task_type, lease_id)


def build_thread_slot_deletion(key: JobKey) -> tuple[str, Row]:
    return "delete_thread_slots", key


def renew_lease(lease: Lease) -> Procedure[None]:
    task_types = _TASK_TYPES_PREFIX + encode_json(lease.task_types)
    yield query("renew_lease", lease=lease.id, expires_ms=lease.expires_ms, task_types=task_types)


def renew_remote_lease(key: JobKey, expires_ms: int) -> Procedure[bool]:
    return bool((yield query("renew_remote_lease", expires_ms=expires_ms, **key._asdict())))


def claim_jobs(lease: Lease, claim: Claim) -> Procedure[ClaimResult]:
    """Lease the ready jobs of the oldest instances."""
    query_name = "lock_quarantined_jobs" if claim.is_quarantined else "lock_ready_jobs"
    set_ids = " ".join(claim.requirement_set_ids)
    ready: list[ClaimedJob] = []
    for task_type in sorted(claim.task_types):
        limit = claim.max_count + 1
        if task_type in claim.concurrency_limits:
            yield query("lock_task_type", task_type=task_type)
            limit = min(limit, claim.concurrency_limits[task_type] - (yield from count_leased_jobs(task_type)))
        if limit > 0:
            rows = yield query(query_name, task_type=task_type, limit=limit, set_ids=set_ids)
            ready += [ClaimedJob(*row) for row in rows]
    ready.sort(key=attrgetter("instance_created_ms"))
    count = yield from _count_jobs_within_budget(ready[: claim.max_count])
    claimed, remaining = ready[:count], ready[count:]
    query_name = "lease_remote_jobs" if lease.id == REMOTE_LEASE_ID else "lease_jobs"
    keys = [(job.instance_id, job.ticket) for job in claimed]
    yield query(query_name, keys, lease=lease.id, expires_ms=lease.expires_ms)
    version_tokens = yield from read_version_tokens({job.instance_id for job in claimed})
    return ClaimResult(claimed, version_tokens, remaining[0].instance_created_ms if remaining else None)


def _count_jobs_within_budget(jobs: Sequence[ClaimedJob]) -> Procedure[int]:
    instance_ids = {job.instance_id for job in jobs}
    if len(instance_ids) > _MAX_UNMEASURED_INSTANCES:
        sizes = yield from measure_instances(instance_ids)
        free_bytes = _MAX_CLAIM_BYTES
        for index, job in enumerate(jobs):
            if free_bytes <= 0 and job.instance_id in sizes:
                return index
            free_bytes -= sizes.pop(job.instance_id, 0)
    return len(jobs)


def count_leased_jobs(task_type: str) -> Procedure[int]:
    [(count,)] = yield query("count_leased_jobs", task_type=task_type)
    return int(count)


def read_queue_status(task_types: Collection[str], set_ids: Collection[str]) -> Procedure[list[QueueStatus]]:
    rows = yield query("read_queue_status", [(name,) for name in task_types], set_ids=" ".join(set_ids))
    return [QueueStatus(*row) for row in rows]


def read_remote_failure_count(key: JobKey) -> Procedure[int | None]:
    """Return None if no remote worker holds the job under `key`."""
    rows = yield query("read_remote_failure_count", **key._asdict())
    return rows[0][0] if rows else None


def select_current_keys(keys: Collection[JobKey]) -> Procedure[set[JobKey]]:
    """Return the keys whose job exists and still has that fence."""
    rows = yield query(_JOB_FENCE.query, [(key.instance_id, key.ticket) for key in keys])
    fences = {row[0]: row[1] for row in rows}
    return {key for key in keys if fences.get(key.ticket) == key.fence}


def count_other_workers(lease_id: str, now_ms: int) -> Procedure[Counter[str]]:
    """Count, by task type, the live workers other than the holder of `lease_id`."""
    rows = yield query("list_other_workers", lease=lease_id, now_ms=now_ms)
    return Counter(name for (encoded,) in rows for name in decode_json(encoded.removeprefix(_TASK_TYPES_PREFIX)))


def read_remote_task_types(now_ms: int) -> Procedure[set[str]]:
    return {name for (name,) in (yield query("list_remote_task_types", now_ms=now_ms))}


def store_remote_task_types(task_types: Collection[str], now_ms: int, expires_ms: int) -> Procedure[None]:
    yield query("delete_expired_remote_task_types", now_ms=now_ms)
    yield query("upsert_remote_task_types", [(name, expires_ms) for name in sorted(task_types)])


def release_due_jobs(now_ms: int) -> Procedure[None]:
    """Make the jobs ready whose retry is due or whose remote lease has expired."""
    yield query("release_due_jobs", now_ms=now_ms)


def release_unknown_jobs(lease_id: str, known_keys: Collection[JobKey]) -> Procedure[None]:
    """The fence is compared too, because a job can be claimed again while its previous attempt still runs."""
    known_tickets = {key.ticket for key in (yield from select_current_keys(known_keys))}
    yield from _release_jobs(lease_id, is_expired=False, except_tickets=known_tickets)


def release_lease(lease_id: str) -> Procedure[None]:
    yield query("delete_lease", lease=lease_id)
    yield query("delete_thread_slots_of_lease", lease=lease_id)
    yield from _release_jobs(lease_id, is_expired=False)


def release_expired_leases(own_lease_id: str, now_ms: int) -> Procedure[None]:
    for (lease_id,) in (yield query("delete_expired_leases", lease=own_lease_id, now_ms=now_ms)):
        yield query("delete_thread_slots_of_lease", lease=lease_id)
        yield from _release_jobs(lease_id, is_expired=True)


def _release_jobs(lease_id: str, *, is_expired: bool, except_tickets: Collection[str] = ()) -> Procedure[None]:
    rows = yield query("list_jobs_of_lease", lease=lease_id)
    keys = [(instance_id, ticket) for instance_id, ticket in rows if ticket not in except_tickets]
    yield query("release_jobs", keys, lease=lease_id, expired_count=int(is_expired))
