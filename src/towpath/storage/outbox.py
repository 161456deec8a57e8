"""The repository of receivers, their undelivered events and their secrets. An empty filter matches everything."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from towpath._util.errors import InvalidValue, NotFound
from towpath._util.result_struct import ResultStruct
from towpath._util.values import decode_json
from towpath.core.changes import OutboxEvent
from towpath.storage.database import Procedure, Row, query
from towpath.storage.listings import Page, build_page_parameters

DISABLED_MS = 2**62
"""The end of the suspension of a receiver that answered 410."""


class UndeliveredEvent(ResultStruct, frozen=True):
    """An outbox event that `receiver` has not acknowledged."""

    receiver: str
    id: str
    type: str
    instance_id: str
    at_ms: int
    attempts: int
    due_ms: int | None
    """The time of the next attempt, or None if the event is dead-lettered."""
    error: str | None
    data: dict[str, Any]


class ReceiverStatus(ResultStruct, frozen=True):
    """A registered receiver, with the counts of its pending and dead-lettered events."""

    name: str
    kind: str | None
    """`http` or `subscriber`. None for events that were committed while their receiver was being removed."""
    types: list[str]
    seen_ms: int | None
    """When a process last had it configured."""
    waiting: int
    given_up: int
    disabled: bool = False
    """The receiver responded with 410. Its events are kept, and not sent until `resend`."""


class ClaimedEvent(NamedTuple):
    seq: int
    attempts: int
    expired_claim_count: int
    event: OutboxEvent


class EventRelease(NamedTuple):
    """The new state of a claimed event that was not delivered. A `due_ms` of None dead-letters it."""

    seq: int
    attempts: int
    due_ms: int | None
    error: str | None


class Registration(NamedTuple):
    """One event type of one receiver."""

    name: str
    type: str
    kind: str
    seen_ms: int


def read_next_due_ms(receiver: str) -> Procedure[int | None]:
    """Return None if the receiver has no pending event, or is disabled."""
    rows = yield query("read_next_due_time", receiver=receiver)
    due_ms: int = max(rows[0]) if rows else DISABLED_MS
    return None if due_ms == DISABLED_MS else due_ms


def claim_events(
    receiver: str, claim_id: str, now_ms: int, until_ms: int, limit: int, is_probe: bool
) -> Procedure[list[ClaimedEvent]]:
    """Claim due events. From `until_ms` on, any process can claim them again."""
    name = "claim_probe_event" if is_probe else "claim_events"
    rows = yield query(name, receiver=receiver, claim=claim_id, now_ms=now_ms, claimed_until_ms=until_ms, limit=limit)
    return [
        ClaimedEvent(seq, attempts, expired_count, OutboxEvent(id, type, at_ms, instance_id, decode_json(data)))
        for seq, attempts, expired_count, id, type, at_ms, instance_id, data in sorted(rows, key=itemgetter(0))
    ]


def end_claim(claim_id: str, delivered_seqs: Sequence[int], releases: Sequence[EventRelease]) -> Procedure[None]:
    yield query("delete_events", [(seq,) for seq in delivered_seqs])
    yield query("release_events", releases, claim=claim_id)


def make_events_due(receiver: str, now_ms: int) -> Procedure[None]:
    yield query("make_events_due", receiver=receiver, now_ms=now_ms)


def suspend_receiver(name: str, until_ms: int) -> Procedure[None]:
    yield query("suspend_receivers", [(name, until_ms)])


def resume_receivers(name: str) -> Procedure[None]:
    yield query("resume_receivers", receiver=name)


def resend_events(receiver: str, event_id: str, now_ms: int) -> Procedure[int]:
    """Make the failed events due, and return their number."""
    return len((yield query("resend_events", receiver=receiver, id=event_id, now_ms=now_ms)))


def discard_events(receiver: str, event_id: str) -> Procedure[int]:
    """Delete the dead-lettered events, and return their number."""
    return len((yield query("discard_events", receiver=receiver, id=event_id)))


def register_receivers(registrations: Iterable[Registration]) -> Procedure[None]:
    yield query("register_receivers", sorted(registrations))


def list_registrations() -> Procedure[list[Registration]]:
    return [Registration(*row) for row in (yield query("list_receivers"))]


def list_receivers() -> Procedure[list[ReceiverStatus]]:
    counts = {row[0]: (row[1], row[2]) for row in (yield query("count_events"))}
    disabled = {name for (name,) in (yield query("list_suspended_receivers", until_ms=DISABLED_MS))}
    statuses = []
    for name, group in groupby((yield from list_registrations()), attrgetter("name")):
        registrations = list(group)
        *_, kind, seen_ms = max(registrations, key=attrgetter("seen_ms"))
        types = [registration.type for registration in registrations]
        statuses.append(ReceiverStatus(name, kind, types, seen_ms, *counts.pop(name, (0, 0)), name in disabled))
    return statuses + [ReceiverStatus(name, None, [], None, *count) for name, count in counts.items()]


def has_secret(name: str) -> Procedure[bool]:
    return bool((yield query("read_secret", name=name)))


def check_receiver_exists(name: str) -> Procedure[None]:
    registered = {row[0] for row in (yield query("list_receivers"))}
    if name not in registered and not (yield query("count_receiver_events", receiver=name, type=""))[0][0]:
        raise NotFound(f"there is no receiver {name!r}")


def remove_receiver(name: str, type: str, discard: bool) -> Procedure[int]:
    registered = yield query("delete_receiver", receiver=name, type=type)
    count: int = (yield query("count_receiver_events", receiver=name, type=type))[0][0]
    if not (registered or count):
        raise NotFound(f"there is no receiver {name!r}" + (f" of the type {type!r}" if type else ""))
    if count:
        if not discard:
            raise InvalidValue(f"the receiver {name!r} has undelivered events ({count:,}); deliver or discard them")
        yield query("delete_receiver_events", receiver=name, type=type)
    if not type:
        yield from resume_receivers(name)
    return count


def list_events(
    receiver: str, is_dead_lettered: bool, limit: int, cursor: str | None
) -> Procedure[Page[UndeliveredEvent]]:
    position = build_page_parameters(limit, cursor)["before_ms"]
    name = "list_dead_lettered_events" if is_dead_lettered else "list_events"
    rows = yield query(name, receiver=receiver, after=position if cursor else 0, limit=limit + 1)
    next_cursor = f"{rows[limit - 1][0]}:events" if len(rows) > limit else None
    return Page([_decode_event(row) for row in rows[:limit]], next_cursor)


def get_or_insert_secret(name: str, candidate: str) -> Procedure[str]:
    """Return the first `candidate` that any process has stored under `name`."""
    yield query("insert_secret", name=name, secret=candidate)
    secret: str = (yield query("read_secret", name=name))[0][0]
    return secret


def _decode_event(row: Row) -> UndeliveredEvent:
    _, receiver, id, type, instance_id, at_ms, attempts, due_ms, error, data = row
    return UndeliveredEvent(receiver, id, type, instance_id, at_ms, attempts, due_ms, error, decode_json(data))
