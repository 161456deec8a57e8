"""Routes for remote workers in any language."""

import asyncio
from typing import Annotated, Any

from litestar import Controller, post
from litestar.exceptions import ServiceUnavailableException
from litestar.params import JSONBody
from msgspec import Meta, Struct

from towpath._util.time import to_milliseconds
from towpath.app.jobs import MAX_JOB_COUNT, MAX_TASK_TYPE_COUNT, LeasedJob
from towpath.model.base import Identifier, Record
from towpath.server.api.base import API_PATH, ApiRequest, Duration, InjectedApp, PathSegment, get_or_head
from towpath.storage.listings import Page, UnclaimedJobs

MAX_LONG_POLL_S = 60


class Renewal(Record, frozen=True, kw_only=True):
    lease: Duration = "PT30S"


class LeaseRequest(Renewal, frozen=True, kw_only=True):
    task_types: Annotated[list[Identifier], Meta(min_length=1, max_length=MAX_TASK_TYPE_COUNT)]
    most: Annotated[int, Meta(ge=1, le=MAX_JOB_COUNT)] = 1
    wait: Duration = 0


class Leased(Struct):
    jobs: list[LeasedJob]


class Renewed(Struct):
    expires_ms: int


class Completion(Record, frozen=True, kw_only=True):
    result: Any = None


class Failure(Record, frozen=True, kw_only=True):
    message: str = ""
    code: Identifier | None = None
    traceback: str | None = None


class Escalation(Record, frozen=True, kw_only=True):
    code: Identifier
    message: str = ""


class JobController(Controller):
    path = f"{API_PATH}/jobs"
    tags = ("jobs",)

    @post("/lease", status_code=200)
    async def lease_jobs(self, app: InjectedApp, request: ApiRequest, data: JSONBody[LeaseRequest]) -> Leased:
        """Lease up to `most` jobs. If none is ready, long-poll for the duration `wait`, but at most 60 seconds."""
        if request.shutdown_event.is_set():
            raise ServiceUnavailableException("the server is stopping", headers={"retry-after": "1"})
        wait_s = min(to_milliseconds(data.wait) / 1000, MAX_LONG_POLL_S)
        # A TaskGroup would wrap an error of `lease` in an ExceptionGroup, which has no HTTP status.
        lease = asyncio.create_task(app.jobs.lease(data.task_types, most=data.most, lease=data.lease, wait=wait_s))
        disconnect = asyncio.ensure_future(request.receive())  # After the body, only a disconnect can arrive.
        tasks: list[asyncio.Future[Any]] = [lease, disconnect, asyncio.create_task(request.shutdown_event.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)
        jobs = [] if lease.cancelled() else lease.result()
        if disconnect.cancelled():
            return Leased(jobs)
        await asyncio.gather(*(app.jobs.release(job.token) for job in jobs), return_exceptions=True)
        return Leased([])

    @get_or_head("/unclaimed")
    async def list_unclaimed_jobs(self, app: InjectedApp) -> Page[UnclaimedJobs]:
        """Count the ready jobs that no worker has claimed, by task type."""
        return Page(await app.unclaimed_jobs())

    @post("/{token:str}/renew", status_code=200)
    async def renew_job(self, app: InjectedApp, token: PathSegment, data: JSONBody[Renewal]) -> Renewed:
        """Extend a job's lease to the duration `lease` from now. On 409, the worker must stop the job."""
        return Renewed(await app.jobs.renew(token, data.lease))

    @post("/{token:str}/complete", status_code=204)
    async def complete_job(self, app: InjectedApp, token: PathSegment, data: JSONBody[Completion]) -> None:
        """Apply a job's result."""
        await app.jobs.complete(token, data.result)

    @post("/{token:str}/fail", status_code=204)
    async def fail_job(self, app: InjectedApp, token: PathSegment, data: JSONBody[Failure]) -> None:
        """Raise the business error `code`. Without `code`, record a failed attempt, so that the job is retried."""
        await app.jobs.fail(token, data.message, code=data.code, traceback=data.traceback)

    @post("/{token:str}/escalate", status_code=204)
    async def escalate_job(self, app: InjectedApp, token: PathSegment, data: JSONBody[Escalation]) -> None:
        """Trigger the task's ESCALATION boundary event."""
        await app.jobs.escalate(token, data.code, data.message)

    @post("/{token:str}/release", status_code=204)
    async def release_job(self, app: InjectedApp, token: PathSegment) -> None:
        """Release a job's lease without counting an attempt."""
        await app.jobs.release(token)
