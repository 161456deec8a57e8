"""Adapters that observe the engine: event buses, notifiers and loggers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from itertools import count
from operator import attrgetter
from typing import Any

lazy from blinker import Signal

from towpath._util.logs import log
from towpath.core.faults import EngineFault
from towpath.engine.notifications import (
    EngineBusEventType,
    EngineBusInstanceTransitionedPayload,
    EngineBusTaskDispatchedPayload,
    EngineNotifier,
    call_best_effort,
)
from towpath.ports.protocols import EventBus, EventNodeEnteredContext, EventNodeLeftContext

type _Unsubscribe = Callable[[], None]
type _Handler = Callable[[str, Any], object]


@dataclass(frozen=True, eq=False)
class _Subscriber:
    """One subscription, so that a handler that is subscribed twice is called twice and removed once."""

    number: int
    handler: _Handler

    def __call__(self, event_name: str, payload: Any) -> object:
        return self.handler(event_name, payload)


def _log_subscriber_error(event_name: str, error: Exception) -> None:
    log.error("a subscriber of %r failed", event_name, exc_info=error)


class _Bus:
    """In the private methods, the name None stands for all events."""

    def __init__(self, on_subscriber_error: Callable[[str, Exception], object] | None = None) -> None:
        self._on_subscriber_error = on_subscriber_error or _log_subscriber_error
        self._numbers = count()
        self._subscribers_by_name: dict[str | None, dict[_Subscriber, None]] = {}

    async def emit(self, event_name: str, payload: Any = None) -> None:
        """Send `payload` to the handlers of `event_name` in subscription order, then to those of `on_any`."""
        for subscriber in [*self._list_subscribers(event_name), *self._list_subscribers(None)]:
            try:
                if isawaitable(result := subscriber(event_name, payload)):
                    await result
            except Exception as error:
                await call_best_effort([(partial(self._on_subscriber_error, event_name), error)])

    def on(self, event_name: str, handler: Callable[[Any], object]) -> _Unsubscribe:
        """Subscribe the synchronous or asynchronous `handler(payload)`. Return a function that unsubscribes it."""
        return self._subscribe(event_name, lambda _, payload: handler(payload))

    def on_any(self, handler: _Handler) -> _Unsubscribe:
        """Subscribe `handler(event_name, payload)` to all events. Return a function that unsubscribes it."""
        return self._subscribe(None, handler)

    def wait_for(self, event_name: str, predicate: Callable[[Any], object] | None = None) -> asyncio.Future[Any]:
        """Subscribe immediately, and return a future of the next payload that the synchronous `predicate` accepts."""
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def resolve_if_accepted(payload: Any) -> None:
            if future.done():
                return
            try:
                if predicate is None or predicate(payload):
                    future.set_result(payload)
            except Exception as error:
                future.set_exception(error)

        unsubscribe = self.on(event_name, resolve_if_accepted)
        future.add_done_callback(lambda _: unsubscribe())
        return future

    def _subscribe(self, name: str | None, handler: _Handler) -> _Unsubscribe:
        subscriber = _Subscriber(next(self._numbers), handler)
        self._add_subscriber(name, subscriber)
        return partial(self._remove_subscriber, name, subscriber)

    def _add_subscriber(self, name: str | None, subscriber: _Subscriber) -> None:
        self._subscribers_by_name.setdefault(name, {})[subscriber] = None

    def _remove_subscriber(self, name: str | None, subscriber: _Subscriber) -> None:
        if subscribers := self._subscribers_by_name.get(name):
            subscribers.pop(subscriber, None)
            if not subscribers:
                del self._subscribers_by_name[name]

    def _list_subscribers(self, name: str | None) -> Iterable[_Handler]:
        return self._subscribers_by_name.get(name, ())


class InMemEventBus(_Bus):
    """An in-process `EventBus`. A handler's exception goes to `on_subscriber_error(name, error)` or to the log."""


class BlinkerEventBus(_Bus):
    """Behaves like `InMemEventBus`, with one blinker signal for each event name."""

    def __init__(self, on_subscriber_error: Callable[[str, Exception], object] | None = None) -> None:
        super().__init__(on_subscriber_error)
        self._signals: dict[str | None, Signal] = {}

    def _add_subscriber(self, name: str | None, subscriber: _Subscriber) -> None:
        self._signals.setdefault(name, Signal()).connect(subscriber, weak=False)

    def _remove_subscriber(self, name: str | None, subscriber: _Subscriber) -> None:
        if signal := self._signals.get(name):
            signal.disconnect(subscriber)
            if not signal.receivers:
                del self._signals[name]

    def _list_subscribers(self, name: str | None) -> Iterable[_Handler]:
        # `Signal.send` has no defined order, and stops at the first receiver that raises.
        signal = self._signals.get(name)
        return sorted(signal.receivers_for(self), key=attrgetter("number")) if signal else ()


def combine_engine_notifiers(*notifiers: EngineNotifier) -> EngineNotifier:
    """Return a notifier that calls `notifiers` concurrently. It raises one error as is, several as `ExceptionGroup`."""

    async def notify_one(notifier: EngineNotifier, method_name: str, payload: object) -> None:
        if isawaitable(result := getattr(notifier, method_name)(payload)):
            await result

    async def notify_all(method_name: str, _: EngineBusEventType, payload: object) -> None:
        calls = (notify_one(notifier, method_name, payload) for notifier in notifiers)
        errors = [error for error in await asyncio.gather(*calls, return_exceptions=True) if error is not None]
        if errors:
            # Python makes the group an ExceptionGroup if each error is an Exception.
            raise errors[0] if len(errors) == 1 else BaseExceptionGroup(f"{len(errors)} notifiers failed", errors)

    return _ForwardingNotifier(notify_all)


def create_event_bus_engine_notifier(bus: EventBus) -> EngineNotifier:
    """Return a notifier that emits each notification on `bus`, under its `EngineBusEventType`."""
    return _ForwardingNotifier(lambda _, event_type, payload: bus.emit(event_type.value, payload))


class _ForwardingNotifier:
    def __init__(self, forward: Callable[[str, EngineBusEventType, object], Awaitable[None] | None]) -> None:
        self._forward = forward

    def on_task_dispatched(self, payload: EngineBusTaskDispatchedPayload) -> Awaitable[None] | None:
        return self._forward("on_task_dispatched", EngineBusEventType.TASK_DISPATCHED, payload)

    def on_instance_transitioned(self, payload: EngineBusInstanceTransitionedPayload) -> Awaitable[None] | None:
        return self._forward("on_instance_transitioned", EngineBusEventType.INSTANCE_TRANSITIONED, payload)

    def on_instance_completed(self, payload: EngineBusInstanceTransitionedPayload) -> Awaitable[None] | None:
        return self._forward("on_instance_completed", EngineBusEventType.INSTANCE_COMPLETED, payload)


class LoggingEngineErrorHandler:
    """An `EngineErrorHandler` that writes to the `towpath` logger."""

    def on_fault(self, fault: EngineFault) -> None:
        """Log `fault` at ERROR."""
        log.error("instance %r: %s at node %r: %s", fault.instance_id, fault.type, fault.node_id, fault.error)


class LoggingEngineNotifier:
    """An `EngineNotifier` that writes to the `towpath` logger, without variables or payloads."""

    def on_task_dispatched(self, payload: EngineBusTaskDispatchedPayload) -> None:
        """Log the job at DEBUG."""
        log.debug("instance %r: task %r dispatched at node %r", payload.instance_id, payload.task_type, payload.node_id)

    def on_instance_transitioned(self, payload: EngineBusInstanceTransitionedPayload) -> None:
        """Log the state and version at DEBUG."""
        log.debug("instance %r: %s at version %d", payload.instance_id, payload.state, payload.target_version)

    def on_instance_completed(self, payload: EngineBusInstanceTransitionedPayload) -> None:
        """Log the final state at INFO."""
        log.info("instance %r: ended as %s", payload.instance_id, payload.state)


class LoggingEventNodeLifecycleHook:
    """An `EventNodeLifecycleHook` that writes to the `towpath` logger and arms nothing."""

    def on_event_node_entered(self, context: EventNodeEnteredContext) -> None:
        """Log the token and node at DEBUG."""
        log.debug("instance %r: token %r waits at node %r", context.instance_id, context.token_id, context.node.id)

    def on_event_node_left(self, context: EventNodeLeftContext) -> None:
        """Log the token, node and reason at DEBUG."""
        message = "instance %r: token %r left node %r: %s"
        log.debug(message, context.instance_id, context.token_id, context.node.id, context.reason)
