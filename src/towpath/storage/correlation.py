"""The tables that message correlation uses: subscriptions, buffered messages and receipts.

A receipt records that a receiver has got a message. It refers to the message by `uid`, which identifies it first as a
pending message and then in the buffer.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from towpath._util.stored_json import encode_stored
from towpath._util.values import encode_json
from towpath.core.instance import Origin
from towpath.storage.database import Procedure, Row, query
from towpath.storage.message_ids import build_recipient_rows
from towpath.storage.pending_messages import Message, generate_message_uid
from towpath.storage.subscription_keys import build_message_subscription_key
from towpath.storage.writes import Check, ConditionalWrite, Precondition

_BUFFERED_MESSAGE_COUNT = Check("check_messages", lock_query="lock_subscription_keys_shared")
_RECEIPT_COUNT = Check("check_receipt_counts", is_exclusive=True, runs_last=True)
_SUBSCRIPTION_EXISTS = Check("check_subscriptions", lock_query="lock_subscription_keys")
_SUBSCRIBING_PROCESS_COUNT = Check("count_subscribing_processes")
_BUFFERED_MESSAGE_RECEIPT_COUNT = Check("check_messages_unconsumed", is_exclusive=True)


class Receiver(NamedTuple):
    """Each `camunda8` process is a separate receiver. All other definitions together are one."""

    definition_id: str
    is_per_process: bool

    def to_row(self) -> tuple[str, int]:
        return self.definition_id, int(self.is_per_process)


class SubscriptionFilter(NamedTuple):
    """Selects the subscriptions with `subscription_key` whose definition has no receipt for the message `uid`."""

    uid: int | None
    started_before_ms: int | None
    subscription_key: str


class Subscription(NamedTuple):
    instance_id: str
    ticket: str
    definition_id: str
    is_ambiguous: bool
    """Whether it has no correlation key, and another instance has a subscription with the same subscription key."""


class BufferFilter(NamedTuple):
    """Selects the buffered messages that a subscription can receive."""

    subscription_key: str
    receiver: Receiver
    tree_started_ms: int


class BufferedMessage(NamedTuple):
    seq: int
    uid: int
    receipt_count: int
    message_id: str | None
    payload: bytes
    transition_count: int


def read_oldest_subscriptions(filters: Sequence[SubscriptionFilter]) -> Procedure[dict[str, Subscription]]:
    return {key: Subscription(*columns) for key, *columns in (yield query("list_oldest_subscriptions", filters))}


def require_no_subscriptions(write: ConditionalWrite, filters: Iterable[SubscriptionFilter]) -> None:
    write.preconditions += [Precondition(_SUBSCRIPTION_EXISTS, filter, None) for filter in filters]


def read_message_processes(names: Collection[str]) -> Procedure[defaultdict[tuple[str, str], list[str]]]:
    """Return the IDs of `camunda8` processes by message name and use, which is "catch" or "start"."""
    definition_ids: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, use, definition_id in (yield query("list_message_processes", [(name,) for name in names])):
        definition_ids[name, use].append(definition_id)
    return definition_ids


def require_subscribing_process_count(write: ConditionalWrite, name: str, process_count: int) -> None:
    write.preconditions.append(Precondition(_SUBSCRIBING_PROCESS_COUNT, (name,), process_count))


def read_receipts(uids: Iterable[int | None]) -> Procedure[defaultdict[int | None, dict[Receiver, str]]]:
    """Return the ID of the receiving instance, by message `uid` and receiver."""
    receipts: defaultdict[int | None, dict[Receiver, str]] = defaultdict(dict)
    for uid, definition_id, is_per_process, instance_id in (
        yield query("list_message_receipts", [(uid,) for uid in uids])
    ):
        receipts[uid][Receiver(definition_id, bool(is_per_process))] = instance_id
    return receipts


def require_receipt_count(write: ConditionalWrite, uid: int | None, receipt_count: int) -> None:
    write.preconditions.append(Precondition(_RECEIPT_COUNT, (uid,), receipt_count))


def build_receipt_row(uid: int | None, receiver: Receiver, instance_id: str) -> tuple[str, Row]:
    return "insert_message_receipts", (uid, *receiver.to_row(), instance_id)


def build_receipt_cleanup_row(uid: int | None) -> tuple[str, Row]:
    """Delete the receipts of the message `uid`, unless it is buffered."""
    return "delete_unused_message_receipts", (uid,)


def build_buffered_message_row(message: Message, accepted_ms: int, receipt_count: int = 0) -> tuple[str, Row]:
    uid = generate_message_uid() if message.uid is None else message.uid
    names = uid, build_message_subscription_key(message.name, message.key), message.name, message.id
    content = encode_json(message.key), encode_stored(message.payload)
    expiry = accepted_ms, message.get_expiry_ms(accepted_ms), int(message.is_retained)
    return "insert_messages", (*names, *content, *expiry, message.transition_count, receipt_count)


def find_keys_with_messages(subscription_keys: Iterable[str], now_ms: int) -> Procedure[dict[str, bool]]:
    """Return, for each key that has buffered messages, whether any of them is retained past its expiry."""
    rows = yield query("list_keys_with_messages", [(key,) for key in subscription_keys], now_ms=now_ms)
    return {key: bool(has_expired) for key, has_expired in rows}


def read_buffered_messages(
    filter: BufferFilter, now_ms: int, after_seq: int, limit: int
) -> Procedure[list[BufferedMessage]]:
    definition_id, per_process = filter.receiver.to_row()
    rows = yield query(
        "list_receivable_messages",
        address=filter.subscription_key,
        definition_id=definition_id,
        per_process=per_process,
        started_ms=filter.tree_started_ms,
        now_ms=now_ms,
        after=after_seq,
        limit=limit,
    )
    return [BufferedMessage(*row) for row in rows]


def require_buffered_count(write: ConditionalWrite, filter: BufferFilter, now_ms: int, message_count: int) -> None:
    subscription_key, receiver, tree_started_ms = filter
    label = f"{subscription_key} {tree_started_ms} {receiver.is_per_process} {receiver.definition_id}"
    key = (now_ms, tree_started_ms, *receiver.to_row(), subscription_key, label)
    write.preconditions.append(Precondition(_BUFFERED_MESSAGE_COUNT, key, message_count or None))


def consume_buffered_message(
    write: ConditionalWrite, message: BufferedMessage, receiver: Receiver, instance_id: str
) -> None:
    """The message stays buffered only if a `camunda8` process uses its name, or it has another instance to start."""
    write.preconditions.append(Precondition(_BUFFERED_MESSAGE_RECEIPT_COUNT, (message.seq,), message.receipt_count))
    write.rows += [
        build_receipt_row(message.uid, receiver, instance_id),
        ("delete_consumed_messages", (message.seq,)),
        ("count_message_receipts", (message.seq,)),
        build_receipt_cleanup_row(message.uid),
        *build_recipient_rows(message.message_id, instance_id),
    ]


def delete_buffered_messages(uids: Sequence[Row]) -> Procedure[None]:
    for name in ("delete_messages", "delete_buffered_starts_of_messages", "delete_unused_message_receipts"):
        yield query(name, uids)


def read_tree_start_times(origins: Collection[Origin]) -> Procedure[list[int]]:
    """Return the creation time of each instance's root. A root is not pruned while its tree has live instances."""
    root_ids = {(origin.parent.root_id,) for origin in origins if origin.parent}
    rows = yield query("list_instance_start_times", [*root_ids])
    created_ms = {id: int(time_ms) for id, time_ms in rows}
    return [created_ms.get(origin.parent and origin.parent.root_id, origin.created_ms) for origin in origins]


def insert_message_uses(definition_id: str, uses: Iterable[tuple[str, str]]) -> Procedure[None]:
    """Each of `uses` is a message name with "catch" or "start"."""
    yield query("insert_message_processes", sorted({(name, kind, definition_id) for name, kind in uses}))
