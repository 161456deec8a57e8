"""The receivers of outbox events, and the channel that calls a subscriber function."""

import asyncio
import difflib
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextvars import copy_context
from typing import ClassVar, Protocol

from towpath._util.annotations import get_signature
from towpath._util.concurrency import DaemonThreadPool
from towpath._util.errors import InvalidValue
from towpath._util.text import check_name
from towpath._util.time import to_milliseconds
from towpath.core.changes import OutboxEvent
from towpath.services.jobs.handlers import Duration, Retry
from towpath.services.outbox.signing import OutboxSigner

EVENT_TYPES = (
    "instance.completed",
    "incident.opened",
    "case.subcase.spawned",
    "case.external.waiting",
    "error.raised",
    "escalation.raised",
)
type SignerSource = Callable[[], Awaitable[OutboxSigner]]
type ReceiverSettings = tuple[str, str | Iterable[str], Retry, Duration, int]
"""The arguments of `Receiver`."""


class NotDelivered(Exception):
    """A failed delivery. Its message has no sensitive data, so it can be stored and logged."""

    def __init__(self, reason: str, *, retry_after_ms: int | None = None, is_gone: bool = False) -> None:
        super().__init__(reason)
        self.retry_after_ms = retry_after_ms
        """The delay from the response's `Retry-After` header."""
        self.is_gone = is_gone
        """The receiver responded with 410, which asks for no further requests."""


class Channel(Protocol):
    """A connection to a receiver, on one event loop."""

    async def deliver(self, event: OutboxEvent) -> None:
        """Raise unless the receiver has acknowledged the event."""

    async def close(self) -> None: ...


class Receiver:
    kind: ClassVar[str]
    signer: OutboxSigner | None = None
    """The signer that was configured for this receiver only."""

    def __init__(
        self, name: str, types: str | Iterable[str], retry: Retry, timeout: Duration, concurrency: int
    ) -> None:
        self.name = check_name(name, "a receiver's name")
        self.types = frozenset(map(_check_event_type, [types] if isinstance(types, str) else types))
        self.retry, self.timeout_ms, self.concurrency = retry, to_milliseconds(timeout), concurrency
        if not self.types:
            raise InvalidValue(f"the receiver {name!r} needs an event type, or '*' for all")
        if concurrency < 1 or self.timeout_ms < 1:
            raise InvalidValue(f"the concurrency and the timeout of the receiver {name!r} must be above 0")

    def accepts(self, type: str) -> bool:
        return type in self.types or "*" in self.types

    async def connect(self, get_signer: SignerSource) -> Channel:
        raise NotImplementedError


class Subscriber(Receiver):
    kind = "subscriber"

    def __init__(self, function: Callable[[OutboxEvent], object], *settings: *ReceiverSettings) -> None:
        super().__init__(*settings)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidValue(f"the subscriber {self.name!r} is a generator, so calling it would do nothing")
        try:
            get_signature(function).bind(None)
        except TypeError:
            raise InvalidValue(f"the subscriber {self.name!r} must take one argument, the event") from None
        self._function = function

    async def connect(self, get_signer: SignerSource) -> Channel:
        return _SubscriberChannel(self._function, self.concurrency)


class _SubscriberChannel:
    def __init__(self, function: Callable[[OutboxEvent], object], concurrency: int) -> None:
        self._function = function
        self._threads, self._slots = DaemonThreadPool("towpath-subscriber"), asyncio.Semaphore(concurrency)

    async def deliver(self, event: OutboxEvent) -> None:
        if inspect.iscoroutinefunction(self._function):
            await self._function(event)
            return
        # A thread cannot be stopped, so one that has timed out keeps its slot until it ends.
        await self._slots.acquire()
        call = self._threads.run(copy_context().run, self._function, event)
        call.add_done_callback(lambda _: self._slots.release())
        if inspect.isawaitable(result := await asyncio.shield(call)):
            await result

    async def close(self) -> None:
        self._threads.close()


def _check_event_type(type: str) -> str:
    """A custom node type can emit any event type, so only a likely typo is rejected."""
    if type == "*" or check_name(type, "an event type") in EVENT_TYPES:
        return type
    if "*" in type:
        raise InvalidValue(f"{type!r} is not an event type; list the types, or use '*' alone for all")
    if matches := difflib.get_close_matches(type.lower(), EVENT_TYPES, 1, 0.88):
        raise InvalidValue(f"{type!r} is not an event type; did you mean {matches[0]!r}?")
    return type
