"""The notifications that the engine sends to the application after a commit."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import StrEnum
from inspect import isawaitable
from typing import Any, Protocol

from msgspec import Struct

from towpath._util.errors import reraise_if_signal
from towpath._util.logs import log
from towpath.core.changes import Changes
from towpath.core.faults import EngineFault
from towpath.core.instance import TERMINAL_STATES, WorkflowState


class EngineBusEventType(StrEnum):
    """The event types on an event bus, one for each method of `EngineNotifier`."""

    TASK_DISPATCHED = "task.dispatched"
    INSTANCE_TRANSITIONED = "instance.transitioned"
    INSTANCE_COMPLETED = "instance.completed"


class EngineBusTaskDispatchedPayload(Struct, frozen=True, gc=False):
    """A job that a TASK created in the step that brought its instance to `target_version`."""

    instance_id: str
    token_id: str
    ticket: str
    node_id: str
    task_type: str
    target_version: int


class EngineBusInstanceTransitionedPayload(Struct, frozen=True, gc=False):
    """The `state` of an instance after the step that brought it to `target_version`."""

    instance_id: str
    state: WorkflowState
    target_version: int


class EngineNotifier(Protocol):
    """Receives notifications after a commit. One may be lost, so read the instance where that matters.

    Each method may be synchronous or asynchronous. An exception that it raises is logged.
    """

    def on_task_dispatched(self, payload: EngineBusTaskDispatchedPayload, /) -> Awaitable[None] | None:
        """Called for each new job."""

    def on_instance_transitioned(self, payload: EngineBusInstanceTransitionedPayload, /) -> Awaitable[None] | None:
        """Called for each step, even if the instance's state has not changed."""

    def on_instance_completed(self, payload: EngineBusInstanceTransitionedPayload, /) -> Awaitable[None] | None:
        """Called when the instance has succeeded, failed or been cancelled."""


class EngineErrorHandler(Protocol):
    """Receives the faults that occur in steps."""

    def on_fault(self, fault: EngineFault, /) -> Awaitable[None] | None:
        """Called for each fault. It may be synchronous or asynchronous. An exception that it raises is logged."""


type Notification = tuple[Callable[[Any], object], object]
"""A callback and its argument."""


def build_notifications(notifier: EngineNotifier, changes: Changes) -> list[Notification]:
    instance = changes.instance
    calls: list[Notification] = []
    for token in changes.created_jobs:
        assert token.wait is not None
        task = EngineBusTaskDispatchedPayload(
            instance.id, token.id, token.ticket, token.position_node_id, token.wait.name, instance.version
        )
        calls.append((notifier.on_task_dispatched, task))
    if changes.base_state not in TERMINAL_STATES:
        # If several steps were saved as one version, only the last one is reported.
        saved = changes.records[changes.base_version - instance.version :]
        for version, record in enumerate(saved, changes.base_version + 1):
            transition = EngineBusInstanceTransitionedPayload(instance.id, record.state, version)
            calls.append((notifier.on_instance_transitioned, transition))
            if record.state in TERMINAL_STATES:
                calls.append((notifier.on_instance_completed, transition))
                break
    return calls


async def call_best_effort(calls: list[Notification]) -> None:
    """Call each synchronous or asynchronous callback. An exception is logged, and does not stop the others."""
    task = asyncio.current_task()
    cancel_count = task.cancelling() if task else 0
    for callback, argument in calls:
        try:
            if (result := callback(argument)) is not None and isawaitable(result):
                await result
        except BaseException as error:
            reraise_if_signal(error)
            is_cancelled = task is not None and (task.cancelling() > cancel_count or not task.get_loop().is_running())
            if is_cancelled and not isinstance(error, Exception):
                raise
            log.exception("%s failed", getattr(callback, "__qualname__", "a callback"))
