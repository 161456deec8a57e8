"""`app.jobs`: the job queue's interface for remote workers, such as those that call the HTTP API."""

from collections.abc import Callable, Iterable
from typing import Any

from towpath._util.errors import InvalidValue
from towpath._util.result_struct import ResultStruct
from towpath._util.text import check_name, sanitize_text
from towpath._util.time import to_milliseconds
from towpath._util.values import copy_value
from towpath.app.session import Session
from towpath.core.faults import StaleTrigger
from towpath.core.instance import Instance
from towpath.core.triggers import TaskFailed
from towpath.nodes.activities.wait import build_wait_token, parse_wait_token
from towpath.services.jobs.handlers import Duration
from towpath.services.jobs.queue import ActiveJob, LeaseLost
from towpath.storage.jobs import JobKey

MAX_JOB_COUNT = 1000
MAX_TASK_TYPE_COUNT = 100
_MIN_LEASE_MS = 100
_MAX_TRACEBACK_LENGTH = 20_000
_MAX_FENCE_DIGITS = 18


class LeasedJob(ResultStruct, frozen=True, kw_only=True):
    """A job that is leased to a remote worker until `expires_ms`."""

    token: str
    """Identifies this lease in the calls that follow."""
    key: str
    """The same on every attempt: use it as an idempotency key."""
    task_type: str
    instance_id: str
    node_id: str
    attempt: int
    variables: dict[str, Any]
    """The node's `payloadVariables` if it lists any, and otherwise the context."""
    expires_ms: int
    traceparent: str | None = None
    """The W3C trace context of the instance's start, for the worker's own spans."""


class RemoteJobs:
    """Leases jobs with the guarantees of a handler: a job has one worker at a time, and its result is applied once.

    Every method that takes a `token`, the `LeasedJob.token`, raises `LeaseLost` if that lease is no longer valid.
    """

    def __init__(self, get_session: Callable[[], Session]) -> None:
        self._get_session = get_session

    async def lease(
        self, task_types: str | Iterable[str], *, most: int = 1, lease: Duration = "PT30S", wait: Duration = 0
    ) -> list[LeasedJob]:
        """Lease ready jobs, those of older instances first. A call that is cancelled leaves no job leased.

        Args:
            task_types: The task types that the worker serves, at most 100.
            most: The maximum number of jobs, at most 1,000.
            lease: How long the jobs are leased, at least 100 ms.
            wait: How long to wait if no job is ready.

        Returns:
            The leased jobs, or an empty list if none became ready.

        Raises:
            InvalidValue: An argument is out of range.
        """
        task_types = [task_types] if isinstance(task_types, str) else task_types
        names = sorted({check_name(name, "a task type") for name in task_types})
        if not 1 <= len(names) <= MAX_TASK_TYPE_COUNT:
            raise InvalidValue(f"task_types must have 1 to {MAX_TASK_TYPE_COUNT} names, not {len(names)}")
        if not 1 <= most <= MAX_JOB_COUNT:
            raise InvalidValue(f"most must be from 1 to {MAX_JOB_COUNT:,}, not {most}")
        queue, timeout_s = self._get_session().job_queue, to_milliseconds(wait) / 1000
        loaded_jobs, expires_ms = await queue.lease(names, most, parse_lease_ms(lease), timeout_s)
        return [_build_leased_job(job, cached.instance, expires_ms) for job, cached in loaded_jobs]

    async def renew(self, token: str, lease: Duration = "PT30S") -> int:
        """Extend the lease to `lease` from now, and return its new expiry time in Unix milliseconds."""
        return await self._get_session().job_queue.renew(_parse_token(token), parse_lease_ms(lease))

    async def complete(self, token: str, result: Any = None) -> None:
        """Complete the job with `result`. If the lease is lost, history records the result as a late result."""
        await self._get_session().job_queue.complete(_parse_token(token), result)

    async def fail(
        self, token: str, message: str = "", *, code: str | None = None, traceback: str | None = None
    ) -> None:
        """Report a failure: a business error if `code` is given, and otherwise a failed attempt, which is retried."""
        key, queue, message = _parse_token(token), self._get_session().job_queue, sanitize_text(message)
        if code is None:
            await queue.fail(key, message, traceback and sanitize_text(traceback, _MAX_TRACEBACK_LENGTH))
        else:
            await queue.report(key, TaskFailed(key.ticket, check_name(code, "an error code"), message))

    async def release(self, token: str) -> None:
        """Return the job to the queue. It is ready immediately, and no attempt is counted."""
        await self._get_session().job_queue.release(_parse_token(token))

    async def escalate(self, token: str, code: str, message: str = "") -> None:
        """Trigger the task's ESCALATION boundary event for `code`. The job stays leased."""
        key, queue = _parse_token(token), self._get_session().job_queue
        await queue.report(key, queue.build_escalation(key.ticket, code, message))


def _build_leased_job(job: ActiveJob, instance: Instance, expires_ms: int) -> LeasedJob:
    token = job.token
    payload = token.wait.payload if token.wait else None
    return LeasedJob(
        token=build_wait_token(job.instance_id, f"{token.ticket}-{job.fence}"),
        key=token.key,
        task_type=job.task_type,
        instance_id=job.instance_id,
        node_id=token.position_node_id,
        attempt=job.attempt_number,
        variables=copy_value(instance.variables(token) if payload is None else payload),
        expires_ms=expires_ms,
        traceparent=instance.origin.traceparent,
    )


def _parse_token(token: str) -> JobKey:
    try:
        instance_id, ticket_and_fence = parse_wait_token(token)
    except StaleTrigger:
        raise LeaseLost from None
    ticket, _, fence = ticket_and_fence.rpartition("-")
    if not (fence.isascii() and fence.isdigit() and len(fence) <= _MAX_FENCE_DIGITS):
        raise LeaseLost
    return JobKey(instance_id, ticket, int(fence))


def parse_lease_ms(lease: Duration) -> int:
    if (lease_ms := to_milliseconds(lease)) < _MIN_LEASE_MS:
        raise InvalidValue(f"lease must be at least {_MIN_LEASE_MS} ms, not {lease!r}")
    return lease_ms
