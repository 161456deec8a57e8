"""Work for which a process lacks a capability. It is stored under its requirement set, for a process that has it."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from towpath._util.values import decode_json, encode_json
from towpath.core.plan import MissingCapability
from towpath.storage.commands import CLAIM_TIMEOUT_MS
from towpath.storage.database import Procedure, Row, query
from towpath.storage.jobs import JobKey
from towpath.storage.pending_messages import PendingRow
from towpath.storage.writes import Check

NEVER_MS = 2**62
"""The due time of a deferred timer, command or pending message."""
FORWARD_TIMEOUT_MS = 5000
"""How long a forwarded call waits for another process to apply it."""
_NO_MESSAGE_SEQ = 0

FORWARDED_CALL_UNANSWERED = Check("check_forwarded_calls", is_exclusive=True)


class RequirementSet(NamedTuple):
    id: str
    capabilities: frozenset[str]
    has_deferrals: bool
    has_forwarded_calls: bool


class ForwardedCall(NamedTuple):
    id: str
    required: frozenset[str]
    request: bytes


class ResumedWork(NamedTuple):
    """Work that is claimed by the caller, as if it had polled for it."""

    instance_ids: list[str]
    pending_messages: list[PendingRow]


@lru_cache(maxsize=1024)
def get_requirement_set_id(capabilities: frozenset[str]) -> str:
    return blake2b(encode_json(sorted(capabilities)), digest_size=8).hexdigest()


def insert_requirement_sets(sets: Iterable[frozenset[str]]) -> Procedure[None]:
    rows = [(get_requirement_set_id(capabilities), encode_json(sorted(capabilities))) for capabilities in set(sets)]
    yield query("insert_requirement_sets", sorted(rows))


def read_requirement_sets(now_ms: int) -> Procedure[list[RequirementSet]]:
    rows = yield query("list_requirement_sets", now_ms=now_ms, after_ms=now_ms - FORWARD_TIMEOUT_MS)
    return [RequirementSet(row[0], frozenset(decode_json(row[1])), bool(row[2]), bool(row[3])) for row in rows]


def defer_instances(errors: Collection[MissingCapability], now_ms: int) -> Procedure[None]:
    """Defer each instance's commands, and its timer if that is due or claimed."""
    yield from _insert_deferrals([(error, _NO_MESSAGE_SEQ) for error in errors], now_ms)
    ids = [(error.instance_id,) for error in errors]
    yield query("reschedule_timers", ids, due_ms=NEVER_MS, from_ms=-NEVER_MS, until_ms=now_ms + CLAIM_TIMEOUT_MS)
    yield query("reschedule_commands", ids, due_ms=NEVER_MS)


def defer_pending_messages(errors_by_seq: Mapping[int, MissingCapability], now_ms: int) -> Procedure[None]:
    yield from _insert_deferrals([(error, seq) for seq, error in errors_by_seq.items()], now_ms)
    yield query("reschedule_pending_messages", [(seq,) for seq in errors_by_seq], due_ms=NEVER_MS)


def resume_deferrals(requirement_set_id: str, now_ms: int, limit: int) -> Procedure[ResumedWork]:
    """If the caller dies, the work is due again when its claim expires."""
    rows = sorted(map(tuple, (yield query("claim_deferrals", id=requirement_set_id, limit=limit))))
    ids, due_ms = [(id,) for _, id, seq in rows if seq == _NO_MESSAGE_SEQ], now_ms + CLAIM_TIMEOUT_MS
    yield query("reschedule_timers", ids, due_ms=due_ms, from_ms=NEVER_MS, until_ms=NEVER_MS)
    yield query("reschedule_commands", ids, due_ms=due_ms)
    posts = yield query(
        "reschedule_pending_messages", [(seq,) for _, _, seq in rows if seq != _NO_MESSAGE_SEQ], due_ms=due_ms
    )
    return ResumedWork([id for (id,) in ids], [PendingRow(*row) for row in posts])


def build_resumption_rows(instance_id: str, now_ms: int) -> list[tuple[str, Row]]:
    """For the commit that ends an instance: any process can then discard its commands and reroute its messages."""
    return [
        ("resume_pending_messages_of_instances", (instance_id,)),
        ("resume_commands_of_instances", (instance_id, now_ms)),
        ("delete_deferrals_of_instances", (instance_id,)),
    ]


def restrict_jobs(capabilities_by_job: Mapping[JobKey, frozenset[str]]) -> Procedure[None]:
    """Release each job, so that only a process with its required capabilities can claim it."""
    yield from insert_requirement_sets(capabilities_by_job.values())
    rows = [(*key, get_requirement_set_id(required)) for key, required in capabilities_by_job.items()]
    yield query("restrict_jobs", rows)


def list_restricted_task_types() -> Procedure[list[tuple[str, str]]]:
    """Return the requirement set ID and task type of each group of unleased restricted jobs."""
    return [(set_id, task_type) for set_id, task_type in (yield query("list_restricted_task_types"))]


def insert_forwarded_calls(calls: Collection[ForwardedCall], now_ms: int) -> Procedure[None]:
    yield from insert_requirement_sets(call.required for call in calls)
    rows = [(call.id, get_requirement_set_id(call.required), now_ms, now_ms, call.request) for call in calls]
    yield query("insert_forwarded_calls", rows)


def claim_forwarded_calls(requirement_set_id: str, now_ms: int, limit: int) -> Procedure[dict[str, bytes]]:
    """Return the requests by call ID, oldest first."""
    times = {"now_ms": now_ms, "again_ms": now_ms + CLAIM_TIMEOUT_MS, "after_ms": now_ms - FORWARD_TIMEOUT_MS}
    rows = yield query("claim_forwarded_calls", id=requirement_set_id, limit=limit, **times)
    return {id: request for _, id, request in sorted(map(tuple, rows))}


def build_response_row(call_id: str, response: bytes) -> tuple[str, Row]:
    return "store_call_responses", (call_id, response)


def store_responses(responses_by_call_id: Mapping[str, bytes]) -> Procedure[None]:
    yield query("store_call_responses", list(responses_by_call_id.items()))


def select_answered_calls(call_ids: Collection[str]) -> Procedure[set[str]]:
    return {id for (id,) in (yield query("list_answered_calls", [(id,) for id in call_ids]))}


def delete_forwarded_calls(call_ids: Collection[str]) -> Procedure[dict[str, bytes | None]]:
    """Return the response, if any, of each call that still existed."""
    return {row[0]: row[1] for row in (yield query("delete_forwarded_calls", [(id,) for id in call_ids]))}


def _insert_deferrals(deferrals: Collection[tuple[MissingCapability, int]], now_ms: int) -> Procedure[None]:
    yield from insert_requirement_sets(error.required for error, _ in deferrals)
    rows = [(error.instance_id, seq, get_requirement_set_id(error.required), now_ms) for error, seq in deferrals]
    yield query("upsert_deferrals", sorted(rows))


def delete_abandoned_calls(before_ms: int) -> Procedure[None]:
    """Delete the forwarded calls that were accepted by `before_ms`, whose callers have died."""
    yield query("delete_abandoned_calls", before_ms=before_ms)


def read_live_capabilities(now_ms: int) -> Procedure[list[frozenset[str]]]:
    """Return the distinct capability sets of the live processes."""
    return [frozenset(decode_json(row[0])) for row in (yield query("list_live_capabilities", now_ms=now_ms))]
