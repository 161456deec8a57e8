"""Decides which jobs the local worker takes. It does no I/O.

- A new job is leased eagerly, in the commit that creates it, if a slot is free and no older instance has a ready job.
- If other workers have its handler, a busy worker takes only its share of the jobs that would increase its load.
- Other jobs are claimed in the next commit, older instances first. So is every job whose type has a concurrency limit.
- If other workers exist, a claim at most doubles the load, so that the first to poll does not take a whole burst.
- A job with large arguments takes several slots, so that running handlers hold a bounded number of bytes.
- A quarantined job runs alone, so that no other job loses its lease if it crashes the process.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from towpath.core.instance import Instance
from towpath.core.tokens import Token
from towpath.services.jobs.handlers import Task
from towpath.storage.jobs import QueueStatus

_MIN_CLAIM_SIZE = 2
_UNLIMITED_CONCURRENCY = 2**30
_MAX_ARGUMENT_BYTES = 128_000_000
"""Limits the JSON size of the arguments of all running handlers. Each slot has an equal share."""
_PEER_CLAIM_TIMEOUT_S = 0.25
"""How long a busy worker does not claim the jobs that it left to other workers. Each of them polls in that time."""


class ClaimRequest(NamedTuple):
    max_count: int
    is_quarantined: bool


class Admission:
    def __init__(self, tasks: Mapping[str, Task], concurrency: int, lease_ms: int, admits_all: bool = False) -> None:
        """`admits_all` is for a simulation, whose scheduler orders the jobs and enforces the limits."""
        concurrency, self.admits_all = _UNLIMITED_CONCURRENCY if admits_all else concurrency, admits_all
        self._tasks, self._concurrency, self._lease_ms = tasks, concurrency, lease_ms
        self._bytes_per_slot = _MAX_ARGUMENT_BYTES // concurrency
        self.is_accepting = False
        self.free_slot_count = concurrency
        self.quarantined_ticket: str | None = None
        """The ticket of the quarantined job that is running."""
        self.ended_count = 0
        """The number of handlers that have ended since the last commit. That many new jobs do not increase the load."""
        self._peer_counts: Counter[str] = Counter()
        self._round_robin_index = 0
        self._left_to_peers_s: float | None = None
        self._oldest_ready_ms: int | None = None
        self._has_ready_limited_job = False
        self._quarantine_seen_s: float | None = None

    def update_queue_status(self, statuses: Sequence[QueueStatus], peer_counts: Counter[str]) -> None:
        """`peer_counts` has the number of other workers for each task type."""
        self._peer_counts = peer_counts = Counter() if self.admits_all else peer_counts
        if self._is_idle() or time.monotonic() - (self._left_to_peers_s or 0) > _PEER_CLAIM_TIMEOUT_S:
            self._left_to_peers_s = None
        for status in statuses:
            if status.oldest_ready_ms is not None and not (self._left_to_peers_s and peer_counts[status.task_type]):
                self._record_ready_job(self._tasks[status.task_type], status.oldest_ready_ms)
        if all(status.oldest_quarantined_ms is None for status in statuses):
            self._quarantine_seen_s = None
        elif self._quarantine_seen_s is None:
            self._quarantine_seen_s = time.monotonic()

    def should_lease_eagerly(self, task: Task, instance_created_ms: int) -> bool:
        oldest_ready_ms = self._oldest_ready_ms
        if (
            self.free_slot_count <= 0
            or (task.concurrency and not self.admits_all)
            or (oldest_ready_ms is not None and instance_created_ms > oldest_ready_ms)
            or self._quarantine_seen_s
            or self.quarantined_ticket
        ):
            self._record_ready_job(task, instance_created_ms)
            return False
        if self.ended_count:
            self.ended_count -= 1
        elif self._peer_counts and not self._is_idle():
            self._round_robin_index += 1
            # If no other worker claims the job within `_PEER_CLAIM_TIMEOUT_S`, this one does.
            if self._round_robin_index % (self._peer_counts[task.task_type] + 1):
                self._left_to_peers_s = self._left_to_peers_s or time.monotonic()
                return False
        return True

    def acquire_slots(self, task: Task, instance: Instance, token: Token) -> int:
        """Return the number of slots that the job has taken."""
        slot_count = 1
        if instance.context_bytes + instance.local_bytes >= self._bytes_per_slot and not self.admits_all:
            payload = token.wait.payload if token.wait and not task.job_parameter else None
            size = task.measure_arguments(instance.variables(token) if payload is None else payload)
            slot_count += size * self._concurrency // _MAX_ARGUMENT_BYTES
        self.free_slot_count -= slot_count
        return slot_count

    def release_slots(self, task: Task, slot_count: int) -> None:
        self.free_slot_count += slot_count
        self.ended_count += 1
        if task.concurrency:
            self._has_ready_limited_job = True

    def get_claim_request(self) -> ClaimRequest | None:
        """Return what the next commit should claim."""
        if self.quarantined_ticket or self.free_slot_count <= 0 or not self.is_accepting:
            return None
        if self._quarantine_seen_s:
            # Other jobs can run for hours, so wait at most `lease_ms` for the worker to become idle.
            if self._is_idle() or time.monotonic() - self._quarantine_seen_s > self._lease_ms / 1000:
                return ClaimRequest(1, is_quarantined=True)
        elif self._oldest_ready_ms is not None or self._has_ready_limited_job:
            return ClaimRequest(self._compute_claim_size(), is_quarantined=False)
        return None

    def record_claim(self, request: ClaimRequest, next_instance_created_ms: int | None) -> None:
        if request.is_quarantined:
            self._quarantine_seen_s = None if next_instance_created_ms is None else time.monotonic()
        else:
            self._oldest_ready_ms, self._has_ready_limited_job = next_instance_created_ms, False

    def _is_idle(self) -> bool:
        return self.free_slot_count >= self._concurrency

    def _compute_claim_size(self) -> int:
        if not any(task_type in self._tasks for task_type in self._peer_counts):
            return self.free_slot_count
        used_slot_count = self._concurrency - self.free_slot_count
        return min(self.free_slot_count, max(_MIN_CLAIM_SIZE, used_slot_count + 2 * self.ended_count))

    def _record_ready_job(self, task: Task, instance_created_ms: int) -> None:
        # A job whose type is at its concurrency limit can wait indefinitely, and must not block eager leases.
        if task.concurrency:
            self._has_ready_limited_job = True
        elif self._oldest_ready_ms is None or instance_created_ms < self._oldest_ready_ms:
            self._oldest_ready_ms = instance_created_ms
