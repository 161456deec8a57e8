"""Runs local handlers. An attempt lasts from a job's lease to the commit of the handler's outcome."""

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

from towpath._util.concurrency import DaemonThreadPool
from towpath._util.errors import InvalidValue, StoreError, reraise_if_signal
from towpath._util.logs import log
from towpath._util.stored_json import TypedCopies
from towpath._util.values import copy_value, to_json_value
from towpath.core.changes import Changes
from towpath.core.faults import describe_error, describe_traceback, get_error_text
from towpath.core.instance import Instance
from towpath.core.plan import Plan, PlanNode
from towpath.core.triggers import TaskCompleted, TaskFailed, TicketTrigger
from towpath.engine.requests import Request
from towpath.services.jobs.admission import Admission
from towpath.services.jobs.handlers import Job, Task, find_business_error
from towpath.services.jobs.isolation import CLEANUP_TIMEOUT_S, HandlerIsolation, running_executor_calls, terminate_tasks
from towpath.services.jobs.queue import ActiveJob, JobQueue, JobReport, LeaseLost, ScheduledRetry
from towpath.storage import jobs
lazy from towpath.services.tracing import SpanRecorder

_MIN_THREAD_GRACE_S = 60
"""The retry of a timed-out thread waits for that thread for this long, or for the task's timeout if that is longer."""


class AttemptScheduler(Protocol):
    """Controls the order of handlers and of their outcomes. Only a simulation has one."""

    def enqueue(self, attempt: Attempt) -> asyncio.Future[None]:
        """Return a future that resolves when the handler can start."""

    def submit(self, request: Request) -> None: ...

    def close(self) -> None: ...


class AttemptPool:
    """The attempts of one worker, and the threads and concurrency slots that they use."""

    def __init__(
        self,
        queue: JobQueue,
        admission: Admission,
        isolation: HandlerIsolation,
        scheduler: AttemptScheduler | None,
        lease_id: str,
    ) -> None:
        self._queue, self._admission, self._lease_id = queue, admission, lease_id
        self.isolation, self.scheduler = isolation, scheduler
        self.submit = scheduler.submit if scheduler else queue.submit
        self.loop = asyncio.get_running_loop()
        self.threads = DaemonThreadPool("towpath-handler")
        self.attempts: dict[str, Attempt] = {}
        """By ticket."""
        self.context_snapshots: dict[int, dict[str, Any]] = {}
        """By `id(instance)`, a shallow copy of its variables that the jobs of one commit share."""
        self._unstarted: deque[tuple[Attempt, Coroutine[Any, Any, None]]] = deque()
        self._empty_event = asyncio.Event()
        self._stored_slots: set[Attempt] = set()

    def start_attempt(self, job: ActiveJob, plan: Plan, instance: Instance, slot_count: int, now_ms: int) -> None:
        queue, ticket = self._queue, job.token.ticket
        if (previous := self.attempts.get(ticket)) and previous.is_running:
            previous.cancel()
        condition = jobs.build_fence_condition(job.instance_id, ticket, job.fence)
        node = plan.nodes[job.token.position_node_id]
        attempt = self.attempts[ticket] = Attempt(
            job.instance_id,
            None,
            now_ms,
            condition,
            queue=queue,
            job=job,
            pool=self,
            task=queue.tasks[job.task_type],
            node=node,
            slot_count=slot_count,
            typed_copies={} if node.stores_result else None,
        )
        if coroutine := attempt.prepare_call(instance):
            if not self._unstarted:
                self.loop.call_soon(self._start_runners)
            self._unstarted.append((attempt, coroutine))

    def _start_runners(self) -> None:
        """One callback starts all the handlers of a commit, which is much cheaper than a callback for each task."""
        try:
            while self._unstarted:
                attempt, coroutine = self._unstarted.popleft()
                runner = self.isolation.create_runner(coroutine)
                if attempt.is_running:
                    attempt.runner = runner
        finally:
            if self._unstarted:  # A signal has interrupted a handler, and the loop may be resumed.
                self.loop.call_soon(self._start_runners)

    def remove_attempt(self, attempt: Attempt) -> None:
        ticket = attempt.job.token.ticket
        if self.attempts.get(ticket) is attempt:
            del self.attempts[ticket]
            if ticket == self._admission.quarantined_ticket:
                self._admission.quarantined_ticket = None
                self._queue.request_flush()  # No other job was claimed during the quarantine.
            if not self.attempts:
                self._empty_event.set()
        if attempt.trigger is None:
            self.request_claim()

    def cancel_closed_attempts(self, changes: Changes) -> None:
        for ticket in changes.removed_tokens:
            if (attempt := self.attempts.get(ticket)) and attempt.is_running:
                token = changes.added_tokens.get(ticket)
                if not (token and token.wait):
                    attempt.cancel()

    def list_runners(self) -> list[asyncio.Task[None]]:
        return [attempt.runner for attempt in self.attempts.values() if attempt.runner]

    def snapshot_variables(self, instance: Instance, variables: dict[str, Any]) -> dict[str, Any]:
        if variables is not instance.context:
            return variables
        if (snapshot := self.context_snapshots.get(id(instance))) is None:
            snapshot = self.context_snapshots[id(instance)] = variables.copy()
        return snapshot

    def store_thread_slot(self, attempt: Attempt) -> None:
        """A thread can outlive its job's lease, so a row counts it against the concurrency limit of its task type."""
        if attempt.task.concurrency and not self.scheduler:
            self._stored_slots.add(attempt)
            job = attempt.job
            self._queue.add_pending_row(jobs.build_thread_slot_insertion(job.key, job.task_type, self._lease_id))

    def release_slots(self, attempt: Attempt) -> None:
        self._admission.release_slots(attempt.task, attempt.slot_count)
        if attempt.task.concurrency and attempt in self._stored_slots:
            self._stored_slots.remove(attempt)
            self._queue.add_pending_row(jobs.build_thread_slot_deletion(attempt.job.key))

    def request_claim(self) -> None:
        if self._admission.get_claim_request():
            self._queue.request_flush()

    async def wait_until_empty(self, deadline_s: float) -> None:
        if self.scheduler:
            self.scheduler.close()
        if self.attempts:
            self._empty_event.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline_s):
                    await self._empty_event.wait()

    async def close(self) -> None:
        self._start_runners()
        runners = self.list_runners()
        for attempt in self.attempts.values():
            attempt.cancel(abandon_thread=True)
        self.threads.close()
        if runners:
            await asyncio.wait(runners, timeout=CLEANUP_TIMEOUT_S)
        terminate_tasks(runners)


class Attempt(JobReport, kw_only=True):
    """One call of a handler. It is also the request that reports the outcome, which saves an object for each step."""

    pool: AttemptPool
    task: Task
    node: PlanNode
    slot_count: int
    typed_copies: TypedCopies | None
    is_running: bool = True
    """False once the handler has ended."""
    runner: asyncio.Task[None] | None = None
    """The handler's task, from its first suspension until it ends."""
    is_cancelled: bool = False
    _job_argument: Job | None = None
    _error_type: str | None = None
    _abandoned_thread: asyncio.Future[Any] | None = None
    """A thread's call that still ran when this attempt failed. It holds the concurrency slots until it ends."""
    _returned_awaitable: bool = False
    _escalations: list[_Escalation] = []
    """The uncommitted escalations. The outcome waits for them, because they would be rejected after it."""
    _deferred_outcome: Callable[[], None] | None = None

    def prepare_call(self, instance: Instance) -> Coroutine[Any, Any, None] | None:
        """Read the variables before another step can change them. If they are invalid, end the attempt."""
        job, task, pool = self.job, self.task, self.pool
        token = job.token
        variables = instance.variables(token)
        payload = token.wait.payload if token.wait else None
        try:
            arguments = task.build_arguments(variables if payload is None else payload, self.typed_copies)
        except BaseException as error:
            reraise_if_signal(error)
            self._end(TaskFailed(token.ticket, "INVALID_INPUT", _describe_cause(error), catchable=False))
            return None
        if task.job_parameter:
            arguments[task.job_parameter] = self._job_argument = Job(
                token.key,
                job.attempt_number,
                job.instance_id,
                token.position_node_id,
                copy_value(payload, self.typed_copies) if payload else {},
                pool.snapshot_variables(instance, variables),
                self._escalate,
                self.typed_copies,
            )
        run = self._run(arguments, pool.scheduler.enqueue(self) if pool.scheduler else None)
        if recorder := task.tracing.recorder:
            return self._run_in_span(run, recorder, instance)
        return run

    def cancel(self, abandon_thread: bool = False) -> None:
        """Cancel a coroutine, or set `Job.cancelled` for a thread. A result that still arrives is a late result."""
        # A second cancellation would interrupt the coroutine's cleanup.
        should_cancel = not self.is_cancelled if self.task.is_async or self._returned_awaitable else abandon_thread
        self.is_cancelled = True
        if self._job_argument:
            self._job_argument.cancelled = True
        if should_cancel:
            self._cancel_runner()

    def _cancel_runner(self) -> None:
        if self.runner:
            # A task that is cancelled before its first step never runs its cleanup.
            self.pool.loop.call_soon(self.runner.cancel)
        elif self.is_running:
            self.pool.loop.call_soon(self._cancel_runner)

    def handle_finished(self) -> None:
        self.pool.remove_attempt(self)

    async def _run(self, arguments: dict[str, Any], start_permit: asyncio.Future[None] | None) -> None:
        task = self.task
        try:
            if start_permit:
                await start_permit
            if not task.is_async:
                self.result = await self._run_in_thread(arguments)
            elif task.timeout_s is None:
                self.result = await task.function(**arguments)
            else:
                self.result = await self._await_with_timeout(task.function(**arguments))
        except BaseException as error:
            if not self.pool.loop.is_running():
                raise  # The garbage collector is closing this coroutine.
            self._end(self._build_business_failure(error) or self._resolve_failure(error))
            reraise_if_signal(error)
        else:
            self._end(self._build_completion())

    async def _run_in_span(self, run: Coroutine[Any, Any, None], recorder: SpanRecorder, instance: Instance) -> None:
        job = self.job
        with recorder.trace_attempt(instance, job.token.position_node_id, job.task_type, job.attempt_number) as span:
            await run
            error_code = self.trigger.code if isinstance(self.trigger, TaskFailed) else None
            recorder.set_attempt_outcome(span, self.is_cancelled, self._error_type or error_code)

    def _build_completion(self) -> TicketTrigger:
        ticket, variable = self.job.token.ticket, self.node.result_variable or "result"
        if not self.node.stores_result:
            return TaskCompleted(ticket)
        try:
            result = to_json_value(self.result, variable, self.queue.limits, self.typed_copies, self.task.result_type)
            return TaskCompleted(ticket, result)
        except BaseException as error:
            reraise_if_signal(error)
            # A retry would repeat the side effect and return the same value.
            return TaskFailed(ticket, "INVALID_RESULT", _describe_cause(error), catchable=False)

    def _build_business_failure(self, error: BaseException) -> TaskFailed | None:
        code_and_message = find_business_error(error)
        return code_and_message and TaskFailed(self.job.token.ticket, *code_and_message)

    def _resolve_failure(self, error: BaseException) -> ScheduledRetry | TaskFailed | None:
        if self.is_cancelled:
            return None
        job, self._error_type = self.job, type(error).__name__
        log.warning(
            "attempt %d of %r in instance %r failed: %s", job.attempt_number, job.task_type, job.instance_id, error
        )
        return self.queue.resolve_failure(job, describe_error(error), describe_traceback(error))

    def _end(self, outcome: TicketTrigger | ScheduledRetry | None) -> None:
        pool = self.pool
        self.is_running = False
        if self.runner or self._job_argument:
            self.runner = self._job_argument = None  # Each has a reference to this attempt.
        if self._abandoned_thread is None:
            pool.release_slots(self)
        if self.is_cancelled or outcome is None:
            # At shutdown the lease is still valid, but a cancelled handler may have done only part of its work.
            if isinstance(outcome, TaskCompleted):
                self.queue.record_late_result(self.job, self.result)
            pool.remove_attempt(self)
        elif isinstance(outcome, ScheduledRetry):
            if self._escalations:
                self._deferred_outcome = partial(self._schedule_retry, outcome)
            else:
                self._schedule_retry(outcome)
        else:
            self.trigger, self.at_ms = outcome, self.queue.now_ms()
            if self._escalations:
                self._deferred_outcome = partial(pool.submit, self)
            else:
                pool.submit(self)

    def _schedule_retry(self, retry: ScheduledRetry) -> None:
        self.queue.schedule_retry(retry)
        self.pool.remove_attempt(self)

    # Escalations.

    def _escalate(self, code: str, message: str) -> None:
        """Can be called from any thread."""
        queue, job = self.queue, self.job
        trigger = queue.build_escalation(job.token.ticket, code, message)
        escalation = _Escalation(
            job.instance_id, trigger, queue.now_ms(), self.condition, queue=queue, job=job, attempt=self
        )
        self._escalations.append(escalation)
        self.pool.loop.call_soon_threadsafe(queue.submit, escalation)

    def remove_escalation(self, escalation: _Escalation) -> None:
        self._escalations.remove(escalation)
        if self._deferred_outcome and not self._escalations:
            submit_outcome, self._deferred_outcome = self._deferred_outcome, None
            submit_outcome()

    # Timeouts and threads.

    def _build_timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the handler ran for more than {self.task.timeout_s:g} s")

    async def _await_with_timeout(self, awaitable: Awaitable[object]) -> object:
        executor_calls: set[asyncio.Future[None]] = set()
        running_executor_calls.set(executor_calls)
        try:
            async with asyncio.timeout(self.task.timeout_s) as timeout:
                return await awaitable
        except TimeoutError:
            if timeout.expired():
                raise self._build_timeout_error() from None
            raise
        finally:
            if timeout.expired() and (running_calls := list(executor_calls)):
                self._abandoned_thread = asyncio.gather(*running_calls)
                self.pool.store_thread_slot(self)
                self._abandoned_thread.add_done_callback(lambda _: self._release_abandoned_slots())

    def _release_abandoned_slots(self) -> None:
        self.pool.release_slots(self)
        self.pool.request_claim()

    async def _run_in_thread(self, arguments: dict[str, Any]) -> object:
        self.pool.store_thread_slot(self)
        call = self.pool.threads.run(copy_context().run, partial(self.task.function, **arguments))
        if self.task.timeout_s is not None:
            await self._wait_for_thread(call, self.task.timeout_s)
        result = await call
        if not inspect.isawaitable(result):
            return result
        # A lambda or decorator around a coroutine function is not recognizable as async until it is called.
        self._returned_awaitable = True
        if self.is_cancelled and self.runner:
            self.runner.cancel()
        return await self._await_with_timeout(result)

    async def _wait_for_thread(self, call: asyncio.Future[object], timeout_s: float) -> None:
        """Return if the outcome of `call` is the outcome of this attempt, and raise `TimeoutError` otherwise."""
        job_argument = self._job_argument
        try:
            await asyncio.wait([call], timeout=timeout_s)
            if call.done():
                return
            if job_argument:
                job_argument.cancelled = True
            # A thread cannot be stopped. Waiting keeps the retry from repeating work that is about to finish.
            await asyncio.wait([call], timeout=max(timeout_s, _MIN_THREAD_GRACE_S))
        except asyncio.CancelledError:
            call.cancel()
            raise
        if not call.done():
            log.warning(
                "a thread of task type %r in instance %r still runs after its timeout and keeps its concurrency slot",
                self.task.task_type,
                self.instance_id,
            )
            self._abandoned_thread = call
            call.add_done_callback(partial(self._start_late_report, job_argument))
        elif call.exception() is None and job_argument and job_argument.saw_cancellation:
            self.queue.record_late_result(self.job, call.result())
        else:
            return
        raise self._build_timeout_error()

    def _start_late_report(self, job_argument: Job | None, call: asyncio.Future[object]) -> None:
        if self.queue.is_open:
            isolation = self.pool.isolation
            isolation.add_task(isolation.create_runner(self._report_abandoned_thread(job_argument, call)))

    async def _report_abandoned_thread(self, job_argument: Job | None, call: asyncio.Future[object]) -> None:
        """Apply the outcome of `call`, unless the retry has started."""
        try:
            if (error := call.exception()) is not None:
                if failure := self._build_business_failure(error):
                    await self._report_before_retry(failure)
            elif inspect.iscoroutine(result := call.result()):
                result.close()
            else:
                self.result, is_partial = result, job_argument and job_argument.saw_cancellation
                if is_partial or not await self._report_before_retry(self._build_completion()):
                    self.queue.record_late_result(self.job, result)
        finally:
            # If the slots were released earlier, the commit that applies the outcome could claim the retry.
            self._release_abandoned_slots()

    async def _report_before_retry(self, trigger: TicketTrigger) -> bool:
        if self.is_cancelled or self.trigger is not None:
            return False
        # The fence increases when the retry is scheduled, when it becomes due and, a third time, when it is claimed.
        for fence in range(self.job.fence, self.job.fence + 3):
            with suppress(LeaseLost, StoreError):
                await self.queue.report(self.job.key._replace(fence=fence), trigger)
                return True
        return False


class _Escalation(JobReport, kw_only=True):
    attempt: Attempt

    def handle_finished(self) -> None:
        self.attempt.remove_escalation(self)


def _describe_cause(error: BaseException) -> str:
    return get_error_text(error) if isinstance(error, InvalidValue) else describe_error(error)
