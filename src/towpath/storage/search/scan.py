"""Runs a search as a scan from the newest instance to the oldest, in windows of creation time.

Most filters have an index in page order. Each window is read from the index whose next entries reach furthest back,
which is the sparsest one there, and the other filters are tested for each entry. Windows grow geometrically, so the
cost follows the rarest filter and needs no statistics.

An ID prefix and an end range have indexes in another order. If such an index has few enough entries, the scan skips to
its newest one; the limit grows with the cost of the windows so far. If the windows cost as much again, it is sorted.

Each query is a separate read, so that a long search does not keep SQLite's only reader from the engine.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import batched
from operator import attrgetter
from sys import maxsize

from towpath.core.instance import TERMINAL_STATES, WorkflowState
from towpath.storage.database import Database, Procedure, Query, Row, query
from towpath.storage.listings import InstanceSummary, Page, build_page_parameters, read_summaries
from towpath.storage.search.filters import Criteria
from towpath.storage.search.index import ANY_INCIDENT
from towpath.storage.search.statements import IndexRange, Parameters, StatementBuilder, Subject

_FIRST_WINDOW_SIZE = 2048
_MAX_WINDOW_SIZE = 65_536
_GROWTH_FACTOR = 3
_EXTENT_LIMIT_FACTOR = 64
"""After the first window, read this many times its size from an unordered index. A smaller attempt is often wasted."""
_RANGES_PER_STATEMENT = 16
_ENTRY_COST = 6
_LOOKUP_COST = 24
"""The times to test an entry of a window and to look up a row, as multiples of reading an unordered entry."""
_UNORDERED_SUBJECTS = (Subject.END_RANGE, Subject.ID_PREFIX)
_LIVE_STATES = (WorkflowState.DRAFT, WorkflowState.WAITING)

type _Key = tuple[int, str]


@dataclass
class _Source:
    """The index ranges that together contain each instance that meets the condition on `subject` once."""

    subject: Subject | str
    ranges: list[IndexRange]
    """In descending order of `newest_ms`."""


async def find_instances(
    database: Database, criteria: Criteria, limit: int, cursor: str | None
) -> Page[InstanceSummary]:
    """Newest first."""
    page = build_page_parameters(limit, cursor)
    scan = _Scan(database, criteria, (page["before_ms"], page["before_id"]))
    return await database.read(read_summaries(await scan.read_keys(page["limit"]), limit))


async def count_instances(database: Database, criteria: Criteria) -> int:
    # The counters of ended instances include the pruned ones, so only those of live instances give the answer.
    other_criteria = criteria._replace(state=None, definition_id=None, definition_version=None)
    if criteria.state in _LIVE_STATES and all(value in (None, {}) or value is False for value in other_criteria):
        rows = await database.read(_run_query(query("count_instances_by_state")))
        return sum(count for id, version, state, count in rows if _is_range_selected(criteria, state, id, version))
    return await _Scan(database, criteria, (maxsize, "")).count_matches()


class _Scan:
    def __init__(self, database: Database, criteria: Criteria, before: _Key) -> None:
        self._database, self._criteria, self._builder = database, criteria, StatementBuilder(criteria)
        # An instance is created before it ends. A tombstone has a negative creation time.
        upper_bounds = criteria.created_before_ms, criteria.ended_before_ms
        self._before = min([before, *((ms, "") for ms in upper_bounds if ms is not None)])
        self._min_ms = max(criteria.created_after_ms or 0, 0)
        self._unordered_sizes: dict[Subject, int] = {}
        self._extent_limit = 0
        """The last limit that the unordered indexes exceeded."""
        self._unindexed_jobs: Sequence[Row] | None = None

    async def read_keys(self, limit: int) -> list[_Key]:
        keys: list[_Key] = []
        sort_limit = 2 * limit
        async for source, min_ms in self._iterate_windows(is_count=False):
            if isinstance(source, Subject):
                rows = await self._fetch(self._builder.build_sorting_query(source, self._get_window(), sort_limit))
                keys += [(created_ms, id) for created_ms, id, is_match in rows if is_match]
                self._before = (rows[-1][0], rows[-1][1]) if len(rows) == sort_limit else (min_ms, "")
                sort_limit = min(sort_limit * _GROWTH_FACTOR**2, _MAX_WINDOW_SIZE)
            else:
                rows = await self._read_window(source, min_ms, limit - len(keys))
                # A job that enters the index between two statements is in the results of both.
                keys += sorted({(created_ms, id) for created_ms, id in rows}, reverse=True)
            if len(keys) >= limit:
                break
        return keys[:limit]

    async def count_matches(self) -> int:
        total = 0
        async for source, min_ms in self._iterate_windows(is_count=True):
            if isinstance(source, Subject):
                [(count,)] = await self._fetch(self._builder.build_unordered_count_query(source, self._get_window()))
                return total + int(count)
            total += sum(count for (count,) in await self._read_window(source, min_ms, None))
        return total

    async def _iterate_windows(self, is_count: bool) -> AsyncIterator[tuple[_Source | Subject, int]]:
        """Yield an ordered source or the subject of an unordered index, and the oldest creation time to read from it.

        The caller reads the window, which moves `_before` past it.
        """
        sources = await self._list_sources()
        # Without another condition every entry is a match. A page then reads few, unless it merges several ranges.
        is_merged = len(sources[0].ranges) > 1 and (not is_count or sources[0].subject is Subject.NODE)
        needs_windows = is_merged or bool(self._builder.list_other_subjects(sources[0].subject))
        size, cost = _FIRST_WINDOW_SIZE, 0
        while self._before > (self._min_ms, ""):
            if cost and await self._skip_to_unordered_entries(max(cost, _FIRST_WINDOW_SIZE * _EXTENT_LIMIT_FACTOR)):
                size, cost = _FIRST_WINDOW_SIZE, 0
                continue
            source, min_ms = sources[0], self._min_ms
            if needs_windows:
                source, min_ms = await self._choose_source(sources, size)
            if source.subject is Subject.NODE and min_ms > self._min_ms and size == _FIRST_WINDOW_SIZE and not is_count:
                # Reading a node may require a scan of all jobs. For a busy node, the newest instances often suffice.
                criteria = self._criteria._replace(state=self._criteria.state or WorkflowState.WAITING)
                source, min_ms = await self._choose_source([await self._read_state_source(criteria)], size)
            spent_cost, cost = cost, cost + size * (_ENTRY_COST + self._estimate_test_cost(source.subject))
            if min_ms == self._min_ms:
                yield source, min_ms
            elif not spent_cost and await self._skip_to_unordered_entries(size):
                size, cost = _FIRST_WINDOW_SIZE, 0
            else:
                subject = self._choose_unordered_index(spent_cost, is_count)
                yield (subject, self._min_ms) if subject else (source, min_ms)
                size = min(size * _GROWTH_FACTOR, _MAX_WINDOW_SIZE)

    async def _list_sources(self) -> list[_Source]:
        criteria = self._criteria
        sources = [
            _Source(name, [IndexRange("labels", {"name": name, "value": value})])
            for name, value in criteria.labels.items()
        ]
        if criteria.requester:
            sources.append(_Source(Subject.REQUESTER, [IndexRange("requesters", {"requester": criteria.requester})]))
        if criteria.with_incidents:
            sources.append(_Source(Subject.INCIDENT, [IndexRange("waiting_nodes", {"node_id": ANY_INCIDENT})]))
        has_state_filter = criteria.state or criteria.definition_id or criteria.definition_version
        if has_state_filter or criteria.has_end_range or not (sources or criteria.node_id):
            sources.append(await self._read_state_source(criteria))
        if criteria.node_id:
            key = {"node_id": criteria.node_id}
            ranges = [
                IndexRange("waiting_nodes", key),
                IndexRange("jobs", key, predicate="(lease IS NULL OR fence > 0)"),
            ]
            sources.append(_Source(Subject.NODE, ranges))
        return sources

    async def _read_state_source(self, criteria: Criteria) -> _Source:
        ranges = [
            _build_state_range(state, id, version, newest_ms)
            for state, id, version, newest_ms in await self._fetch(query("list_state_ranges"))
            if newest_ms >= self._min_ms and _is_range_selected(criteria, state, id, version)
        ]
        return _Source(Subject.STATE_AND_VERSION, sorted(ranges, key=attrgetter("newest_ms"), reverse=True))

    async def _choose_source(self, sources: Sequence[_Source], size: int) -> tuple[_Source, int]:
        """Return the source whose next `size` entries reach furthest back, and the creation time that they reach."""
        best_source, best_ms = sources[0], maxsize
        for source in sources:
            offset, min_ms = size // min(len(source.ranges) or 1, _RANGES_PER_STATEMENT), self._min_ms
            if source.subject is Subject.STATE_AND_VERSION and self._criteria.has_end_range:
                offset *= _LOOKUP_COST // _ENTRY_COST  # Only this index rejects an entry's end time without a lookup.
            for ranges in batched(source.ranges, _RANGES_PER_STATEMENT, strict=False):
                if ranges[0].newest_ms < min_ms or min_ms > best_ms:
                    break
                rows = await self._fetch(self._builder.build_boundary_query(ranges, self._get_window(min_ms), offset))
                min_ms = max([min_ms, *(created_ms for (created_ms,) in rows)])
            if min_ms == best_ms == self._min_ms and size > _FIRST_WINDOW_SIZE:
                # Two sources end within a large window, so a smaller one must show which is sparser.
                return await self._choose_source(sources, size // _GROWTH_FACTOR)
            if min_ms < best_ms:
                best_source, best_ms = source, min_ms
        return best_source, best_ms

    async def _skip_to_unordered_entries(self, limit: int) -> bool:
        """Skip to the newest entry of an unordered index. Return False if none has fewer than `limit` entries."""
        if limit < self._extent_limit * _GROWTH_FACTOR:
            return False
        for subject in _UNORDERED_SUBJECTS:
            if subject in self._unordered_sizes or subject not in self._builder.list_other_subjects(None):
                continue
            [(count, newest_ms)] = await self._fetch(self._builder.build_extent_query(subject, limit))
            if count < limit:
                self._unordered_sizes[subject] = count
                self._before = min(self._before, (newest_ms + 1 if count else 0, ""))
                return True
        self._extent_limit = limit
        return False

    def _choose_unordered_index(self, max_cost: int, is_count: bool) -> Subject | None:
        """A count tests every entry of the index, and a page only the newest ones."""
        for subject, entry_count in self._unordered_sizes.items():
            if entry_count * (1 + is_count * self._estimate_test_cost(subject)) <= max_cost:
                return subject
        return None

    def _estimate_test_cost(self, subject: Subject | str | None) -> int:
        """Estimate the cost of rejecting an entry. Every index has the ID, and that of states also the end time."""
        if subject is Subject.STATE_AND_VERSION:
            return 0
        return _LOOKUP_COST * len(set(self._builder.list_other_subjects(subject)) - {Subject.ID_PREFIX})

    async def _read_window(self, source: _Source, min_ms: int, limit: int | None) -> list[Row]:
        ranges = [index_range for index_range in source.ranges if index_range.newest_ms >= min_ms]
        criteria = self._criteria
        if source.subject is Subject.STATE_AND_VERSION and not (criteria.state or criteria.node_id):
            groups = _group_with_later_states(ranges)
        else:
            groups = list(batched(ranges, _RANGES_PER_STATEMENT, strict=False))
        if source.subject is Subject.NODE:
            if self._unindexed_jobs is None:
                self._unindexed_jobs = await self._database.read(_read_unindexed_jobs(self._criteria.node_id))
            if self._unindexed_jobs:
                groups.append((IndexRange("jobs", {}, rows=self._unindexed_jobs),))
        rows: list[Row] = []
        for group in groups:
            window = self._get_window(min_ms)
            rows += await self._fetch(self._builder.build_range_query(group, source.subject, window, limit))
        self._before = min_ms, ""
        return rows

    def _get_window(self, min_ms: int = 0) -> Parameters:
        return {"min_ms": max(min_ms, self._min_ms), "before_ms": self._before[0], "before_id": self._before[1]}

    async def _fetch(self, composed_query: Query) -> Sequence[Row]:
        return await self._database.read(_run_query(composed_query))


def _run_query(composed_query: Query) -> Procedure[Sequence[Row]]:
    return (yield composed_query)


def _is_range_selected(criteria: Criteria, state: str, definition_id: str, version: str) -> bool:
    return (
        criteria.state in (None, state)
        and criteria.definition_id in (None, definition_id)
        and criteria.definition_version in (None, version)
        and (state in TERMINAL_STATES or not criteria.has_end_range)
    )


def _group_with_later_states(ranges: Sequence[IndexRange]) -> list[tuple[IndexRange, ...]]:
    """Return the ranges of each statement, including those that an instance can have entered since they were listed.

    All states of a version are read by one statement, so that an instance whose state changes is found exactly once.
    """
    states_by_version: defaultdict[tuple[object, object], set[str]] = defaultdict(set)
    for index_range in ranges:
        key, state = index_range.key, str(index_range.key["state"])
        later_states = (WorkflowState.WAITING, *TERMINAL_STATES) if state in _LIVE_STATES else ()
        states_by_version[key["definition_id"], key["definition_version"]].update([state], map(str, later_states))
    groups: list[tuple[IndexRange, ...]] = []
    for (id, version), states in states_by_version.items():
        if not groups or len(groups[-1]) + len(states) > _RANGES_PER_STATEMENT:
            groups.append(())
        groups[-1] += tuple(_build_state_range(state, id, version) for state in states)
    return groups


def _build_state_range(state: str, definition_id: object, version: object, newest_ms: int = maxsize) -> IndexRange:
    key = {"state": state, "definition_id": definition_id, "definition_version": version}
    return IndexRange("instances", key, newest_ms)


def _read_unindexed_jobs(node_id: str | None) -> Procedure[Sequence[Row]]:
    """A job that was written already leased has no entry in `jobs_by_node`, which would slow down every step."""
    if (yield query("detect_unindexed_jobs", node_id=node_id)):
        return (yield query("list_unindexed_jobs", node_id=node_id))
    return []
