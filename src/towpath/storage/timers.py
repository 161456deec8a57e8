"""Finds and claims the instances that have due timers or commands, and the time at which other work is due."""

from typing import NamedTuple

from towpath.storage.commands import CLAIM_TIMEOUT_MS
from towpath.storage.database import Procedure, query


class DueTimes(NamedTuple):
    """The earliest due time of each kind of stored work, or None if there is none."""

    timer_ms: int | None
    job_retry_ms: int | None
    lease_expiry_ms: int | None
    pending_message_ms: int | None
    command_ms: int | None
    timer_start_ms: int | None


def read_due_times(own_lease_id: str) -> Procedure[DueTimes]:
    """`lease_expiry_ms` excludes the lease `own_lease_id`."""
    [row] = yield query("get_due_times", lease=own_lease_id)
    return DueTimes(*row)


def claim_due_timers(now_ms: int, limit: int) -> Procedure[list[str]]:
    """Return the IDs of the instances to wake, which other processes then skip for `CLAIM_TIMEOUT_MS`."""
    return _claim_instances("claim_timers", now_ms, limit)


def claim_due_commands(now_ms: int, limit: int) -> Procedure[list[str]]:
    """Like `claim_due_timers`, for the instances that have commands."""
    return _claim_instances("claim_commands", now_ms, limit)


def _claim_instances(query_name: str, now_ms: int, limit: int) -> Procedure[list[str]]:
    rows = yield query(query_name, now_ms=now_ms, claimed_until_ms=now_ms + CLAIM_TIMEOUT_MS, limit=limit)
    # RETURNING has no order, so each row begins with its sort key.
    return list(dict.fromkeys(instance_id for _, instance_id in sorted(map(tuple, rows))))
