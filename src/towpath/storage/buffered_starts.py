"""The queue of messages behind a start key: each starts an instance once the previous instance has ended.

The commit that ends an instance frees its start key only if the queue is empty. Otherwise it writes a
`StartKeyReleased`, whose routing passes the key to the next instance, so no later message can overtake the queue. Every
transaction that adds to the queue or frees the key locks the key's row first.
"""

from collections.abc import Iterable
from typing import NamedTuple

from towpath._util.stored_json import encode_stored
from towpath._util.values import decode_json
from towpath.storage.correlation import BufferedMessage, Receiver
from towpath.storage.database import Procedure, Row, query
from towpath.storage.pending_messages import StartKeyReleased
from towpath.storage.writes import Check, ConditionalWrite, Precondition, Rows

_START_KEY_HELD = Check("check_start_keys", is_exclusive=True)
_START_QUEUE_TAIL = Check("check_start_queue_tails", is_exclusive=True, runs_last=True)


class BufferedStart(NamedTuple):
    seq: int
    definition_id: str
    name: str
    key: str
    message: BufferedMessage


def enqueue_start(write: ConditionalWrite, start_key: str, uid: int | None, receiver: Receiver) -> None:
    write.preconditions.append(Precondition(_START_KEY_HELD, (start_key,), 1))
    write.rows.append(("insert_buffered_starts", (start_key, uid, *receiver.to_row())))


def build_release_rows(start_key: str, now_ms: int) -> Rows:
    """Build the rows for the commit that ends the instance that holds `start_key`."""
    return [
        ("lock_start_keys", (start_key,)),
        ("delete_start_keys", (start_key,)),
        ("insert_start_key_releases", (start_key, now_ms, encode_stored(StartKeyReleased(start_key)))),
    ]


def acquire_start_key(write: ConditionalWrite, start_key: str) -> None:
    write.preconditions.append(Precondition(_START_KEY_HELD, (start_key,), None))
    write.rows.append(("insert_start_keys", (start_key,)))


def read_held_start_keys(start_keys: Iterable[str]) -> Procedure[set[str]]:
    return {key for (key,) in (yield query("list_held_start_keys", [(key,) for key in start_keys]))}


def prepare_key_release(start_key: str) -> Procedure[ConditionalWrite]:
    """Return a write that empties the queue and frees `start_key`, if neither has changed since this call."""
    is_held = yield from read_held_start_keys([start_key])
    [(_, last_seq)] = yield query(_START_QUEUE_TAIL.query, [(start_key,)])
    preconditions = [
        Precondition(_START_KEY_HELD, (start_key,), 1 if is_held else None),
        Precondition(_START_QUEUE_TAIL, (start_key,), last_seq),
    ]
    return ConditionalWrite(
        preconditions, [build_dequeue_row(start_key, last_seq), ("delete_start_keys", (start_key,))]
    )


def find_next_start(start_key: str, released_ms: int) -> Procedure[BufferedStart | None]:
    """Return the first entry of the queue whose message had not expired at `released_ms`."""
    rows = yield query("find_next_buffered_start", start_key=start_key, released_ms=released_ms)
    for seq, definition_id, name, key, *columns in rows:
        return BufferedStart(seq, definition_id, name, decode_json(key), BufferedMessage(*columns))
    return None


def build_dequeue_row(start_key: str, last_seq: int) -> tuple[str, Row]:
    return "dequeue_buffered_starts", (start_key, last_seq)


def build_start_cancellation_row(uid: int, receiver: Receiver) -> tuple[str, Row]:
    """Remove the message `uid` from the queues of `receiver`, because one of its subscriptions has received it."""
    return "delete_received_buffered_starts", (uid, *receiver.to_row())
