"""Read-only listings of children, user tasks, jobs, messages and history, with keyset pagination."""

from collections.abc import Collection, Sequence
from sys import maxsize
from typing import Any, NamedTuple, TypedDict

import msgspec

from towpath._util.errors import InvalidValue
from towpath._util.result_struct import ResultStruct
from towpath._util.stored_json import decode_stored
from towpath._util.text import check_name
from towpath._util.values import copy_value, decode_json
from towpath.core.history import ActivityLogEntry, StepRecord, build_log_entries
from towpath.core.instance import WorkflowState
from towpath.storage.database import Procedure, Row, query
from towpath.storage.labels import read_labels
from towpath.storage.retention import read_oldest_tree_start
from towpath.storage.subscription_keys import UNASSIGNED_KEY, build_assignee_key, build_group_key

MAX_PAGE_SIZE = 10_000
MAX_JOB_COUNT = 10_000
HISTORY_BATCH_SIZE = 1_000
_decode_values = msgspec.json.Decoder(dict[int, dict[str, Any]]).decode


class Page[T](ResultStruct, frozen=True):
    """One page of a listing. To get the next page, pass `next_cursor` as `cursor`. It is None on the last page."""

    items: list[T]
    next_cursor: str | None = None


class InstanceSummary(ResultStruct, frozen=True):
    """An instance without its variables and tokens. `incidents` is the number of its open incidents."""

    id: str
    definition_id: str
    definition_version: str
    state: WorkflowState
    created_ms: int
    updated_ms: int
    parent_id: str | None
    incidents: int
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class JobStatus(ResultStruct, frozen=True):
    """An open job. `claimed` is True while a worker holds its lease."""

    instance_id: str
    ticket: str
    task_type: str
    node_id: str
    created_ms: int
    claimed: bool
    failures: int
    lost_leases: int
    retry_ms: int | None
    """When the next attempt is due, if the previous one failed."""


class UnclaimedJobs(ResultStruct, frozen=True):
    """The jobs of one task type that are ready to run, and that no worker has claimed."""

    task_type: str
    count: int
    oldest_ms: int
    capped: bool = False
    """If True, there are more than `count` jobs, and `oldest_ms` covers only those at the head of the queue."""


class KeptMessage(ResultStruct, frozen=True):
    """A buffered message, which no instance has received."""

    name: str
    key: str | None
    payload: Any
    accepted_ms: int
    expires_ms: int


class UserTaskRow(NamedTuple):
    since_ms: int
    position: int
    instance_id: str
    ticket: str


class PageParameters(TypedDict):
    """The sort key of the previous page's last row, and a `limit` with one extra row that detects a next page."""

    before_ms: int
    before_id: str
    limit: int


def convert_row[T: msgspec.Struct](struct_type: type[T], row: Row) -> T:
    """Convert a row whose columns are in the order of the fields of `struct_type`."""
    return msgspec.convert(dict(zip(struct_type.__struct_fields__, row, strict=True)), struct_type, strict=False)


def build_page_parameters(limit: int, cursor: str | None) -> PageParameters:
    if not isinstance(limit, int) or not 1 <= limit <= MAX_PAGE_SIZE:
        raise InvalidValue(f"limit must be from 1 to {MAX_PAGE_SIZE:,}, not {limit!r}")
    if cursor is None:
        return {"before_ms": maxsize, "before_id": "", "limit": limit + 1}
    before_ms, _, before_id = str(cursor).partition(":")
    if not (before_ms.isascii() and before_ms.isdigit() and len(before_ms) < 19 and before_id):
        raise InvalidValue(f"{cursor!r} is not the next_cursor of a page")
    return {"before_ms": int(before_ms), "before_id": check_name(before_id, "a cursor"), "limit": limit + 1}


def _parse_numeric_cursor(limit: int, cursor: str | None) -> tuple[int, int] | None:
    page = build_page_parameters(limit, cursor)
    if cursor is None:
        return None
    if not (page["before_id"].isdecimal() and int(page["before_id"]) <= maxsize):
        raise InvalidValue(f"{cursor!r} is not the next_cursor of this kind of page")
    return page["before_ms"], int(page["before_id"])


def _build_next_cursor(rows: Sequence[Row], limit: int) -> str | None:
    """Each row begins with the two columns of its sort key."""
    return "{}:{}".format(*rows[limit - 1]) if len(rows) > limit else None


def list_children(instance_id: str, limit: int, cursor: str | None) -> Procedure[Page[InstanceSummary]]:
    """Oldest first."""
    page = build_page_parameters(limit, cursor)
    after_ms = page["before_ms"] if cursor else -1
    keys = yield query("page_children", id=instance_id, after_ms=after_ms, after_id=page["before_id"], limit=limit + 1)
    return (yield from read_summaries(keys, limit))


def read_summaries(keys: Sequence[Row], limit: int) -> Procedure[Page[InstanceSummary]]:
    rows = {row[0]: row for row in (yield query("list_instance_summaries", [(id,) for _, id in keys[:limit]]))}
    labels_by_id = yield from read_labels(rows)
    summaries = [convert_row(InstanceSummary, (*rows[id], labels_by_id[id])) for _, id in keys[:limit] if id in rows]
    return Page(summaries, _build_next_cursor(keys, limit))


def list_user_tasks(
    assignee: str | None, groups: Sequence[str], limit: int, cursor: str | None
) -> Procedure[Page[UserTaskRow]]:
    """Oldest first. With neither `assignee` nor `groups`, list all user tasks."""
    after_ms, after_position = _parse_numeric_cursor(limit, cursor) or (-1, 0)
    page = {"after_ms": after_ms, "after_position": after_position, "limit": limit + 1}
    rows: list[Row] = []
    if assignee is None and not groups:
        rows += yield query("page_user_tasks", **page)
    else:
        for key in [UNASSIGNED_KEY, *map(build_assignee_key, filter(None, [assignee])), *map(build_group_key, groups)]:
            rows += yield query("list_subscriptions_by_key", address=key, **page)
    # A user task has one row for its assignee and one for each group, and they differ only in their subscription key.
    tasks = sorted({UserTaskRow(*row) for row in rows})
    return Page(tasks[:limit], _build_next_cursor(tasks, limit))


def list_buffered_messages(expired: bool, now_ms: int, limit: int, cursor: str | None) -> Procedure[Page[KeptMessage]]:
    """Latest expiry first."""
    first_key = (now_ms, maxsize) if expired else (maxsize, 0)
    before_ms, before_seq = min(_parse_numeric_cursor(limit, cursor) or first_key, first_key)
    has_retained = yield query("find_retained_message", now_ms=now_ms)
    oldest_start_ms = (yield from read_oldest_tree_start()) if has_retained else maxsize
    page = {"before_ms": before_ms, "before_seq": before_seq, "limit": limit + 1}
    rows = yield query("list_messages", expired=int(expired), now_ms=now_ms, oldest_start_ms=oldest_start_ms, **page)
    messages = [
        KeptMessage(name, decode_json(key), copy_value(decode_stored(payload)), accepted_ms, expires_ms)
        for _, name, key, payload, accepted_ms, expires_ms in rows[:limit]
    ]
    return Page(messages, _build_next_cursor([(expires_ms, seq) for seq, *_, expires_ms in rows], limit))


def list_history(
    instance_id: str, limit: int, cursor: str | None, backwards: bool
) -> Procedure[Page[ActivityLogEntry]]:
    """Return the entries of `limit` steps. Within a page they are oldest first, even if `backwards` is True."""
    version, serial = _parse_numeric_cursor(limit, cursor) or (maxsize if backwards else 0, 0)
    name = "page_history_backwards" if backwards else "page_history"
    rows = yield query(name, id=instance_id, version=version, serial=serial, limit=limit + 1)
    entries: list[ActivityLogEntry] = []
    for version, serial, at_ms, structure, values in rows[:limit][:: -1 if backwards else 1]:
        record = StepRecord(version, at_ms, decode_json(structure), values and _decode_values(values), serial)
        entries += build_log_entries(instance_id, record)
    return Page(entries, _build_next_cursor(rows, limit))


def list_instance_jobs(instance_id: str) -> Procedure[list[JobStatus]]:
    return [convert_row(JobStatus, row) for row in (yield query("list_instance_jobs", id=instance_id))]


def list_unclaimed_jobs(ignored_types: Collection[str] = ()) -> Procedure[list[UnclaimedJobs]]:
    groups, task_type = [], ""
    # Skip from one task type to the next in the indexes, so that a long queue is not read to its end.
    while next_types := [name for name in (yield query("get_next_unclaimed_task_type", after=task_type))[0] if name]:
        if (task_type := min(next_types)) in ignored_types:
            continue
        [(count, oldest_ms)] = yield query("count_unclaimed_jobs", task_type=task_type, max_count=MAX_JOB_COUNT + 1)
        if count:
            groups.append(UnclaimedJobs(task_type, min(count, MAX_JOB_COUNT), oldest_ms, count > MAX_JOB_COUNT))
    return groups
