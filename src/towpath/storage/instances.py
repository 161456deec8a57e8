"""Reads instances and their version tokens."""

from collections.abc import Collection
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from towpath._util.errors import NotFound
from towpath.core.faults import Refused
from towpath.core.instance import Instance, Origin
from towpath.storage.database import Procedure, query
from towpath.storage.snapshots import decode_origin
from towpath.storage.writes import Check

INSTANCE_VERSION = Check("lock_instances")
"""Maps an instance ID to its version token."""

PRUNED = "PRUNED"
"""The stored state of a pruned root instance whose ID is still reserved."""


class Pruned(Refused, NotFound):
    """The instance has ended and was pruned, and its ID stays reserved for `Retention.refuse_ids_for`."""

    def __init__(self, instance_id: str) -> None:
        super().__init__(f"instance {instance_id!r} has ended and was pruned, and its id is not yet free again")


class InstanceRow(NamedTuple):
    """The arguments of `decode_instance`. Decoding is left to the caller, so that it does not hold a connection."""

    id: str
    version: int
    state: str
    origin: bytes
    snapshots: list[bytes]
    """The full snapshot, followed by the patches."""
    uses_patches: bool


def compute_version_token(instance: Instance, version: int) -> int:
    """Identify a stored state. The version alone cannot: pruning frees an ID, whose versions then restart at 1."""
    return instance.origin.created_ms * 1000 + version


def read_version_tokens(instance_ids: Collection[str]) -> Procedure[dict[str, int]]:
    return {row[0]: row[1] for row in (yield query("read_version_tokens", [(id,) for id in instance_ids]))}


def read_instances(instance_ids: Collection[str]) -> Procedure[list[InstanceRow]]:
    rows = yield query("load_instances", [(id,) for id in instance_ids])
    instances = []
    for _, group in groupby(sorted(rows, key=lambda row: (row[0], row[5] or 0)), itemgetter(0)):
        parts = list(group)
        id, version, state, origin, snapshot, _, _ = parts[0]
        snapshots = [part[6] for part in parts] if snapshot is None else [snapshot]
        instances.append(InstanceRow(id, version, state, origin, snapshots, uses_patches=snapshot is None))
    return instances


def read_origin(instance_id: str) -> Procedure[Origin | None]:
    """Return None if the ID is free. Raise `Pruned` if it is reserved."""
    for encoded, state in (yield query("get_instance_origin", id=instance_id)):
        if state == PRUNED:
            raise Pruned(instance_id)
        return decode_origin(encoded)
    return None


def measure_instances(instance_ids: Collection[str]) -> Procedure[dict[str, int]]:
    """Return the stored size in bytes of those instances that use patches. All others are small."""
    return {row[0]: row[1] for row in (yield query("measure_instances", [(id,) for id in instance_ids]))}


def list_stopped_instances(instance_ids: Collection[str]) -> Procedure[list[str]]:
    """Return those of `instance_ids` that have ended or have an open incident."""
    return [id for (id,) in (yield query("list_stopped_instances", [(id,) for id in instance_ids]))]


def list_descendants_with_incidents(root_id: str) -> Procedure[list[str]]:
    descendant_ids, parent_ids = [], [root_id]
    while parent_ids:
        children = yield query("list_running_children", [(id,) for id in parent_ids])
        descendant_ids += [id for id, has_incident in children if has_incident]
        parent_ids = [id for id, _ in children]
    return descendant_ids
