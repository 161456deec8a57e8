"""Aggregates over all instances, read from counters and indexes without a scan of the instances."""

from collections import Counter, defaultdict
from typing import NamedTuple

from towpath._util.errors import InvalidValue
from towpath._util.result_struct import ResultStruct
from towpath._util.text import abbreviate, check_name, sanitize_text
from towpath.core.instance import WorkflowState
from towpath.storage.database import Procedure, query
from towpath.storage.definitions import list_deployments
from towpath.storage.listings import Page, build_page_parameters, list_unclaimed_jobs


class VersionOverview(ResultStruct, frozen=True):
    """A deployed version of a definition, with the number of its instances by state."""

    version: str
    deployed_ms: int
    current: bool
    states: dict[WorkflowState, int]


class DefinitionOverview(ResultStruct, frozen=True):
    """A definition, with the number of its instances and open incidents over all versions."""

    id: str
    states: dict[WorkflowState, int]
    """Instance counts by state, without zeros. An instance that has ended is still counted after it is pruned."""
    incidents: int
    versions: list[VersionOverview]
    """Oldest first."""


class IncidentGroup(ResultStruct, frozen=True):
    """The open incidents that have the same definition, node and error code."""

    definition_id: str
    node_id: str
    code: str
    count: int
    oldest_ms: int
    newest_ms: int


class Lags(ResultStruct, frozen=True):
    """How long work that is due has been waiting for a worker."""

    jobs_ms: dict[str, int]
    """By task type, the age of the oldest ready job."""
    timer_ms: int
    """The delay of the most overdue timer, or 0."""


class IncidentRow(NamedTuple):
    opened_ms: int
    instance_id: str
    ticket: str


def list_definitions() -> Procedure[list[DefinitionOverview]]:
    state_counts: defaultdict[tuple[str, str], dict[WorkflowState, int]] = defaultdict(dict)
    for id, version, state, count in (yield query("count_instances_by_state")):
        if count:
            state_counts[id, version][WorkflowState(state)] = count
    versions_by_id = defaultdict(list)
    totals: defaultdict[str, Counter[WorkflowState]] = defaultdict(Counter)
    for deployment in (yield from list_deployments()):
        id, version = deployment.id, deployment.version
        states = state_counts[id, version]
        versions_by_id[id].append(VersionOverview(version, deployment.deployed_ms, deployment.current, states))
        totals[id] += Counter(states)
    incidents: Counter[str] = Counter()
    for group in (yield from list_incident_groups()):
        incidents[group.definition_id] += group.count
    return [DefinitionOverview(id, dict(totals[id]), incidents[id], versions_by_id[id]) for id in versions_by_id]


def count_tokens(definition_id: str, version: str) -> Procedure[dict[str, int]]:
    rows = yield query("count_tokens_by_node", id=definition_id, version=version)
    return {node_id: count for node_id, count in rows if count}


def list_incident_groups() -> Procedure[list[IncidentGroup]]:
    groups = [IncidentGroup(*row) for row in (yield query("list_incident_groups"))]
    return sorted(groups, key=lambda group: (-group.count, group.definition_id, group.node_id, group.code))


def list_group_incidents(
    definition_id: str, node_id: str, code: str, limit: int, cursor: str | None
) -> Procedure[Page[IncidentRow]]:
    """Newest first. The cursor is a ticket, followed by a cursor in the format of `build_page_parameters`."""
    ticket, _, page_cursor = (cursor or "").partition(":")
    page = build_page_parameters(limit, page_cursor if cursor is not None else None)
    group = {
        "definition_id": check_name(definition_id, "a definition id"),
        "node_id": _check_text(node_id, "a node id"),
        "code": _check_text(code, "an error code"),
    }
    rows = yield query("page_group_incidents", before_ticket=_check_text(ticket, "a cursor"), **group, **page)
    incidents = [IncidentRow(*row) for row in rows[:limit]]
    return Page(incidents, "{2}:{0}:{1}".format(*incidents[-1]) if len(rows) > limit else None)


def read_lags(now_ms: int) -> Procedure[Lags]:
    jobs_ms = {jobs.task_type: max(0, now_ms - jobs.oldest_ms) for jobs in (yield from list_unclaimed_jobs())}
    [(due_ms,)] = yield query("get_earliest_timer")
    return Lags(jobs_ms, 0 if due_ms is None else max(0, now_ms - due_ms))


def _check_text(text: str, description: str) -> str:
    """`check_name` is too strict here, because the ID of a generated node may exceed its length limit."""
    if not isinstance(text, str) or sanitize_text(text) != text:
        raise InvalidValue(f"{description} must be text that a database can hold, not {abbreviate(text)}")
    return text
