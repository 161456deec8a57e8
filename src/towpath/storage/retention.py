"""Deletes ended instance trees, or erases their values. Each procedure writes few rows, to keep its locks short."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from sys import maxsize
from typing import NamedTuple

from msgspec.structs import replace

from towpath._util.values import decode_json, encode_json
from towpath.core.instance import TERMINAL_STATES, Instance, WorkflowState
from towpath.core.triggers import Start, decode_trigger
from towpath.storage.correlation import delete_buffered_messages, read_tree_start_times
from towpath.storage.database import Procedure, Row, query
from towpath.storage.message_ids import NAME_DIGEST_LENGTH
from towpath.storage.pending_messages import REFUSED_START
from towpath.storage.snapshots import encode_snapshot
from towpath.storage.subscription_keys import build_message_subscription_key

_UNERASED_EVENT_FIELDS = ("instanceID", "definitionID", "nodeID", "childID", "childDefinitionID", "state", "code")


class RootKey(NamedTuple):
    created_ms: int
    id: str


class MessageExpiry(NamedTuple):
    seq: int
    uid: int
    expires_ms: int
    is_retained: bool
    has_buffered_start: bool


class MessageIdAge(NamedTuple):
    id: str
    accepted_ms: int
    is_buffered: bool


class _TreeMember(NamedTuple):
    id: str
    state: str
    updated_ms: int
    root_id: str


def list_ended_roots(
    definition_id: str, version: str, state: WorkflowState, before_ms: int, after: RootKey | None, limit: int
) -> Procedure[list[RootKey]]:
    """Return a page of the root instances that reached `state` by `before_ms`."""
    after_ms, after_id = after or (-1, "")
    page = {"after_ms": after_ms, "after_id": after_id, "before_ms": before_ms, "limit": limit}
    rows = yield query("page_ended_roots", state=state.value, definition_id=definition_id, version=version, **page)
    return [RootKey(*row) for row in rows]


def find_finished_trees(root_ids: Collection[str], before_ms: int) -> Procedure[dict[str, list[str]]]:
    """Return, by root ID, the instance IDs of each tree that had fully ended by `before_ms`, children first."""
    trees = yield from _read_trees(root_ids)
    ended = {
        root_id: members
        for root_id, members in trees.items()
        if all(member.state in TERMINAL_STATES and member.updated_ms <= before_ms for member in members)
    }
    if ended:
        # A child's `Start` may still be a command. If it was just applied, the second read finds the new instance.
        latest_ms = max(member.updated_ms for members in ended.values() for member in members)
        for (document,) in (yield query("list_old_command_triggers", before_ms=latest_ms)):
            if isinstance(start := decode_trigger(document), Start) and start.origin.parent:
                ended.pop(start.origin.parent.root_id, None)
        trees = yield from _read_trees(ended)
    return {id: [member.id for member in reversed(trees[id])] for id in ended if len(trees[id]) == len(ended[id])}


def _read_trees(root_ids: Collection[str]) -> Procedure[defaultdict[str, list[_TreeMember]]]:
    trees: defaultdict[str, list[_TreeMember]] = defaultdict(list)
    rows = yield query("list_tree_roots", [(id,) for id in root_ids])
    while members := [_TreeMember(*row) for row in rows]:
        for member in members:
            trees[member.root_id].append(member)
        rows = yield query("list_tree_children", [(member.id,) for member in members])
    return trees


def delete_instances(instance_ids: Sequence[str], before_ms: int, reserved_until_ms: int) -> Procedure[None]:
    """Each root instance leaves a tombstone, which reserves its ID until `reserved_until_ms`."""
    keys = [(id,) for id in sorted(instance_ids)]
    roots = yield query("tombstone_roots", keys, before_ms=before_ms, created_ms=-reserved_until_ms, empty=b"")
    children = yield query("delete_children", keys)
    deleted = sorted((id,) for (id,) in (*roots, *children))
    for name in (
        "delete_patches",
        "delete_history",
        "delete_commands_of_instances",
        "delete_recipients_of_instances",
        "delete_labels_of_instances",
    ):
        yield query(name, deleted)
    yield query("delete_requesters", deleted)


def delete_expired_tombstones(now_ms: int, limit: int) -> Procedure[int]:
    """Return the number of instance IDs that this has freed."""
    return len((yield query("delete_expired_tombstones", min_created_ms=-now_ms, limit=limit)))


def list_message_expiries(after_seq: int, limit: int) -> Procedure[list[MessageExpiry]]:
    """Page by primary key, so that sending a message does not have to maintain an index by time."""
    return [MessageExpiry(*row) for row in (yield query("page_message_expiries", after=after_seq, limit=limit))]


def list_message_id_ages(after_id: str, limit: int) -> Procedure[list[MessageIdAge]]:
    return [MessageIdAge(*row) for row in (yield query("page_message_id_ages", after=after_id, limit=limit))]


def delete_message_ids(message_ids: Collection[str]) -> Procedure[None]:
    for name in ("delete_message_ids", "delete_recipients_of_message_ids"):
        yield query(name, [(id,) for id in message_ids])


def read_oldest_tree_start() -> Procedure[int]:
    """Return the start time of the oldest instance tree that can still subscribe to a message, or else `maxsize`."""
    rows = yield query("list_live_tree_starts")
    triggers = (decode_trigger(document) for _, document in rows if document)
    start_times = yield from read_tree_start_times([start.origin for start in triggers if isinstance(start, Start)])
    return min([*start_times, *(start_ms for start_ms, _ in rows if start_ms is not None)], default=maxsize)


def erase_instances(instances: Sequence[Instance], now_ms: int) -> Procedure[None]:
    """Keep the structure of the history and the error codes. An undelivered event is still sent, without its values."""
    keys = [(instance.id,) for instance in instances]
    yield query("erase_instances", [_build_erased_row(instance) for instance in instances])
    for name in (
        "delete_patches",
        "erase_history",
        "delete_requesters",
        "delete_commands_of_instances",
        "delete_labels_of_instances",
    ):
        yield query(name, keys)
    yield query("delete_messages_by_key", [(build_message_subscription_key(REFUSED_START, id),) for (id,) in keys])
    # A full digest could confirm a guess of the payload.
    yield query("erase_message_digests", keys, length=NAME_DIGEST_LENGTH)
    yield from delete_buffered_messages((yield query("list_erasable_messages", keys, now_ms=now_ms)))
    events = yield query("list_instance_events", keys)
    yield query("erase_events", [(seq, _encode_erased_event(decode_json(data))) for seq, data in events])


def _build_erased_row(instance: Instance) -> Row:
    origin = replace(
        instance.origin, input_digest="", requester=None, beneficiary=None, message_key=None, business_key=None
    )
    erased = Instance(instance.id, origin)
    erased.error = instance.error and replace(instance.error, message="")
    return instance.id, encode_json(origin), encode_snapshot(erased)


def _encode_erased_event(data: Mapping[str, object]) -> bytes:
    erased = {name: value if name in _UNERASED_EVENT_FIELDS else None for name, value in data.items()}
    return encode_json(erased | {"erased": True})
