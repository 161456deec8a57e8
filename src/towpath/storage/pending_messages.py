"""Pending messages: messages, signals and starts that one commit stores and a later commit routes.

They are stored as tagged JSON, so their tags and encoded field names must not change.
"""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from towpath._util.errors import InvalidValue
from towpath._util.limits import Limits
from towpath._util.stored_json import build_stored_decoder, encode_stored
from towpath._util.text import check_name
from towpath._util.time import to_milliseconds
from towpath._util.values import to_json_value
from towpath.core.triggers import Start
from towpath.storage.database import Procedure, Row, query
from towpath.storage.message_ids import MessageIdentity, build_identity
from towpath.storage.subscription_keys import build_signal_subscription_key
from towpath.storage.writes import Check, ConditionalWrite, Precondition

DEFAULT_TTL_MS = 24 * 3600 * 1000
REFUSED_START = "towpath.refused-start"
"""The name of the message that preserves the input of a queued start whose instance ID was already in use."""

PENDING_MESSAGE_EXISTS = Check("check_pending_messages", is_exclusive=True)


class Message(msgspec.Struct, tag="Message", omit_defaults=True):
    name: str
    key: str | None = None
    payload: Any = None
    id: str | None = None
    ttl_ms: int | None = None
    """None if the sender gave no `ttl`."""
    transition_count: int = msgspec.field(default=0, name="moves")
    uid: int | None = None
    """Assigned when routing begins. Receipts refer to it."""

    @property
    def is_retained(self) -> bool:
        """Whether the message stays available after expiry to the instance trees that had started by then."""
        return self.ttl_ms is None and self.key is not None

    def get_expiry_ms(self, accepted_ms: int) -> int:
        return accepted_ms + (DEFAULT_TTL_MS if self.ttl_ms is None else self.ttl_ms)

    def build_identity(self) -> MessageIdentity | None:
        return build_identity(self.id, self.name, {"key": self.key}, self.payload)


class Signal(msgspec.Struct, tag="Signal", omit_defaults=True):
    name: str
    payload: Any = None
    transition_count: int = msgspec.field(default=0, name="moves")
    starts_only: bool = False
    """Whether the commit that stored the signal has already broadcast it to the subscriptions."""


class QueuedStart(msgspec.Struct, tag="QueuedStart"):
    instance_id: str
    start: Start

    starts_only: ClassVar[Literal[True]] = True
    """No subscription receives it."""


class StartKeyReleased(msgspec.Struct, tag="StartKeyReleased"):
    """The instance that held `start_key` has ended, and messages are buffered behind it."""

    start_key: str

    starts_only: ClassVar[Literal[True]] = True


class ConflictingMessage(msgspec.Struct, tag="ConflictingMessage"):
    """A message whose sender got the outcome `conflict`. It is never delivered, only listed as expired."""

    message: Message

    starts_only: ClassVar[Literal[True]] = True


PendingMessage = Message | Signal | QueuedStart | StartKeyReleased | ConflictingMessage
decode_pending_message: Callable[[bytes], PendingMessage] = build_stored_decoder(PendingMessage)


class PendingRow(NamedTuple):
    seq: int
    accepted_ms: int
    document: bytes
    source: int | None = None
    """Identifies the application's transaction that inserted the row, if there was one."""


class PendingSummary(NamedTuple):
    oldest_ms: int | None
    """The earliest acceptance time, ignoring deferred messages."""
    oldest_unrouted_ms: int | None
    """The same, also ignoring partly routed messages."""
    has_deferred: bool


def build_pending_message_row(pending: PendingMessage, now_ms: int) -> tuple[str, Row]:
    return "insert_pending_messages", (now_ms, now_ms, encode_stored(pending))


def generate_message_uid() -> int:
    return secrets.randbits(63)


def build_broadcast_rows(
    signal: Signal, accepted_ms: int, thrower_id: str = "", first_excluded_position: int = 0
) -> list[tuple[str, Row]]:
    """Build a command for each subscription, except the thrower's new ones from `first_excluded_position` on."""
    id = os.urandom(12).hex()
    key = build_signal_subscription_key(signal.name)
    broadcast = id, key, accepted_ms, signal.transition_count, thrower_id, first_excluded_position
    return [
        ("insert_signals", (id, encode_stored(signal.payload))),
        ("broadcast_signals", broadcast),
        ("delete_consumed_signals", (id,)),
    ]


def check_message_id(id: str | None) -> str | None:
    return None if id is None else check_name(id, "a message id")


def create_message(name: str, key: object, payload: Any, id: str | None, ttl: Any, limits: Limits) -> Message:
    key = to_json_value(key, "key", limits)
    if key is not None and not (isinstance(key, str) or type(key) is int):
        raise InvalidValue(f"a message's key must be a string or an integer, not {type(key).__name__}")
    return Message(
        check_name(name, "a message name"),
        None if key is None else str(key),
        to_json_value(payload, "payload", limits),
        check_message_id(id),
        None if ttl is None else to_milliseconds(ttl),
    )


def build_partly_routed_row(message: Message, accepted_ms: int, due_ms: int) -> tuple[str, Row]:
    identity = message.build_identity() or (None, None)
    return "insert_partly_routed_messages", (message.uid, accepted_ms, due_ms, encode_stored(message), *identity)


def require_pending(write: ConditionalWrite, seq: int) -> None:
    write.preconditions.append(Precondition(PENDING_MESSAGE_EXISTS, (seq,), 1))


def build_deletion_row(seq: int) -> tuple[str, Row]:
    return "delete_pending_messages", (seq,)


def insert_queued(accepted_ms: int, document: bytes, identity: MessageIdentity | None) -> Procedure[None]:
    yield query("insert_queued_messages", [(accepted_ms, document, *(identity or (None, None)))])


def claim_due(now_ms: int, claim_expiry_ms: int, limit: int, max_bytes: int) -> Procedure[list[PendingRow]]:
    rows = yield query(
        "claim_pending_messages", now_ms=now_ms, claim_expiry_ms=claim_expiry_ms, limit=limit, max_bytes=max_bytes
    )
    return [PendingRow(*row) for row in rows]


def list_by_source(last_seqs_by_source: Mapping[int, int]) -> Procedure[list[PendingRow]]:
    return [
        PendingRow(*row) for row in (yield query("list_pending_messages_by_source", list(last_seqs_by_source.items())))
    ]


def list_by_message_id(message_id: str | None) -> Procedure[list[PendingRow]]:
    return [PendingRow(*row) for row in (yield query("list_pending_messages_by_id", message_id=message_id))]


def find_partly_routed_seq(uid: int | None) -> Procedure[int | None]:
    return next((seq for _, seq in (yield query("list_partly_routed_messages", [(uid,)]))), None)


def is_pending(seq: int) -> Procedure[bool]:
    return bool((yield query(PENDING_MESSAGE_EXISTS.query, [(seq,)])))


def reset_accepted_times(seqs: Iterable[int], now_ms: int) -> Procedure[None]:
    yield query("reset_accepted_times", [(seq,) for seq in seqs], now_ms=now_ms)


def read_summary(deferred_due_ms: int) -> Procedure[PendingSummary]:
    [row] = yield query("get_pending_message_summary", never_ms=deferred_due_ms)
    return PendingSummary(*row)


def list_oldest(deferred_due_ms: int, limit: int) -> Procedure[list[tuple[int, PendingMessage]]]:
    """Return the oldest messages that are not deferred, each with its acceptance time."""
    rows = yield query("list_oldest_pending_messages", never_ms=deferred_due_ms, limit=limit)
    return [(accepted_ms, decode_pending_message(document)) for accepted_ms, document in rows]


def list_deferred_times(instance_ids: Iterable[str]) -> Procedure[list[tuple[str, int]]]:
    """Return the receiver's instance ID and the acceptance time of each deferred message."""
    rows = yield query("list_deferred_pending_messages", [(id,) for id in instance_ids])
    return [(instance_id, accepted_ms) for instance_id, accepted_ms in rows]
