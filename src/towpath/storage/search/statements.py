"""Composes the SQL of a search. It is the same for both databases.

Each statement reads one chosen index. All other conditions are inside a CASE expression and look up other tables with
scalar subqueries, so that no query planner can choose a different index or join order.
"""

import sys
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from towpath.storage.database import Query, Row
from towpath.storage.search.filters import Criteria
from towpath.storage.search.index import ANY_INCIDENT

type Parameters = Mapping[str, object]


class Subject(Enum):
    """What a condition tests. A statement omits the condition that its index already guarantees."""

    ID_PREFIX = auto()
    END_RANGE = auto()
    STATE_AND_VERSION = auto()
    INCIDENT = auto()
    REQUESTER = auto()
    NODE = auto()


_WINDOW = "{0} >= :min_ms AND ({0}, {1}) < (:before_ms, :before_id)"
_NEWEST_FIRST = "ORDER BY created_ms DESC, id DESC"
_INSTANCE_COLUMNS = ", state, definition_id, definition_version, ended_ms"
_ID_RANGE = "id >= :id_prefix AND id < :id_prefix_end"
_END_RANGE = "ended_ms >= :ended_after_ms AND ended_ms < :ended_before_ms"
_INSTANCES_WITH_FIRST_LABEL = (
    "(SELECT instance_id AS id, created_ms, ended_ms FROM tp.labels WHERE name = :name0 AND value = :value0) l"
)


def _build_probe(table: str, condition: str) -> str:
    """Return SQL that is true if the instance `k` has such a row in `table`."""
    key = "p.created_ms = k.created_ms AND p.instance_id = k.id"
    return f"(SELECT 1 FROM tp.{table} p WHERE {condition} AND {key}) IS NOT NULL"


_HAS_WAITING_TOKEN = _build_probe("waiting_nodes", "p.node_id = :node_id")
_JOB_PROBE = "(SELECT 1 FROM tp.jobs j WHERE j.instance_id = k.id AND j.node_id = :node_id{} LIMIT 1)"
_IS_FIRST_ROW_AT_NODE = f"NOT {_HAS_WAITING_TOKEN} AND {_JOB_PROBE.format(' AND j.ticket < k.ticket')} IS NULL"
"""An instance may have several jobs and other tokens at one node, and must be found once."""


class IndexRange(NamedTuple):
    """Entries of an index that are ordered by creation time and ID, as a page is."""

    table: str
    key: Parameters
    """The values of the leading columns."""
    newest_ms: int = sys.maxsize
    """No entry is newer."""
    predicate: str = "true"
    """The WHERE clause of a partial index."""
    rows: Sequence[Row] | None = None
    """Jobs that were already read, in place of an index."""

    def build_select(self, number: int, parameters: dict[str, object]) -> str:
        """Select the entries within the window, and add `key` to `parameters` under names that end in `number`."""
        parameters |= {f"{column}_key{number}": value for column, value in self.key.items()}
        time_column, id_column, other_columns = {
            "instances": ("created_ms", "id", _INSTANCE_COLUMNS),
            "jobs": ("born_ms", "instance_id", ", ticket"),
        }.get(self.table, ("created_ms", "instance_id", ""))
        table = "ROWS(born_ms bigint, instance_id text, ticket text) r" if self.rows else f"tp.{self.table}"
        conditions = [f"{column} = :{column}_key{number}" for column in self.key]
        conditions += self.predicate, _WINDOW.format(time_column, id_column)
        columns = f"{time_column} AS created_ms, {id_column} AS id{other_columns}"
        return f"SELECT {columns} FROM {table} WHERE {' AND '.join(conditions)}"


class StatementBuilder:
    """Builds the queries for `criteria`. A `window` has the parameters `min_ms`, `before_ms` and `before_id`."""

    def __init__(self, criteria: Criteria) -> None:
        self._parameters: dict[str, object] = criteria._asdict()
        self._conditions: dict[Subject | str, str] = {}
        """SQL about the candidate `k`, by subject or label name."""
        self._column_conditions: dict[Subject, str] = {}
        """SQL about the columns of `instances` that other indexes lack."""
        self._unordered_ranges = {
            Subject.ID_PREFIX: ("tp.instances", _ID_RANGE, "id"),
            Subject.END_RANGE: (
                _INSTANCES_WITH_FIRST_LABEL if criteria.labels else "tp.instances",
                _END_RANGE,
                "ended_ms",
            ),
        }
        """The table, the condition and the range column of each index that is not in page order."""
        if criteria.id_prefix:
            self._parameters["id_prefix_end"] = _compute_prefix_end(criteria.id_prefix)
            self._conditions[Subject.ID_PREFIX] = _ID_RANGE
        if criteria.with_incidents:
            self._parameters["any_incident"] = ANY_INCIDENT
            self._conditions[Subject.INCIDENT] = _build_probe("waiting_nodes", "p.node_id = :any_incident")
        if criteria.requester:
            self._conditions[Subject.REQUESTER] = _build_probe("requesters", "p.requester = :requester")
        for number, (name, value) in enumerate(criteria.labels.items()):
            self._parameters |= {f"name{number}": name, f"value{number}": value}
            self._conditions[name] = _build_probe("labels", f"p.name = :name{number} AND p.value = :value{number}")
        if criteria.node_id:
            self._conditions[Subject.NODE] = f"({_HAS_WAITING_TOKEN} OR {_JOB_PROBE.format('')} IS NOT NULL)"
        if criteria.has_end_range:
            self._parameters["ended_after_ms"] = criteria.ended_after_ms or 0
            if criteria.ended_before_ms is None:
                self._parameters["ended_before_ms"] = sys.maxsize
            self._column_conditions[Subject.END_RANGE] = _END_RANGE
        if columns := [name for name in ("state", "definition_id", "definition_version") if self._parameters[name]]:
            self._parameters["state"] = criteria.state and criteria.state.value
            self._column_conditions[Subject.STATE_AND_VERSION] = " AND ".join(f"{name} = :{name}" for name in columns)

    def list_other_subjects(self, subject: Subject | str | None) -> list[Subject | str]:
        return [other for other in (*self._conditions, *self._column_conditions) if other != subject]

    def build_boundary_query(self, ranges: Sequence[IndexRange], window: Parameters, offset: int) -> Query:
        """Select for each range the creation time of its entry at `offset`, unless it has fewer entries."""
        parameters = {**window, "offset": offset}
        selects = [
            f"SELECT * FROM (SELECT created_ms FROM ({index_range.build_select(number, parameters)}) k "
            f"{_NEWEST_FIRST} LIMIT 1 OFFSET :offset) a"
            for number, index_range in enumerate(ranges)
        ]
        return _compose_query(" UNION ALL ".join(selects), parameters)

    def build_range_query(
        self, ranges: Sequence[IndexRange], subject: Subject | str | None, window: Parameters, limit: int | None
    ) -> Query:
        """Select the keys of the newest `limit` matches in `ranges`, or if `limit` is None, the count of each range."""
        parameters = {**self._parameters, **window, "limit": limit}
        selects = []
        for number, index_range in enumerate(ranges):
            test = self._build_test(subject, index_range.table)
            matches = f"FROM ({index_range.build_select(number, parameters)}) k WHERE {test}"
            page = f"SELECT * FROM (SELECT created_ms, id {matches} {_NEWEST_FIRST} LIMIT :limit) a"
            selects.append(page if limit else f"SELECT count(*) {matches}")
        sql = " UNION ALL ".join(selects) + (f" {_NEWEST_FIRST} LIMIT :limit" if limit and len(ranges) > 1 else "")
        return _compose_query(sql, parameters, ranges[0].rows)

    # The entries of an ID prefix or an end range are in a different order than a page.

    def build_extent_query(self, subject: Subject, limit: int) -> Query:
        """Select the number of entries for `subject`, up to `limit`, and the newest creation time among those."""
        entries = f"{self._build_unordered_select(subject, 'created_ms', 'ASC')} LIMIT :limit"
        return _compose_query(
            f"SELECT count(*), max(created_ms) FROM ({entries}) u", self._parameters | {"limit": limit}
        )

    def build_sorting_query(self, subject: Subject, window: Parameters, limit: int) -> Query:
        """Select the newest `limit` keys of the index for `subject`, each with whether it matches all conditions."""
        candidates = f"{self._build_unordered_window(subject)} {_NEWEST_FIRST} LIMIT :limit"
        sql = f"SELECT created_ms, id, {self._build_test(subject)} FROM ({candidates}) k {_NEWEST_FIRST}"
        return _compose_query(sql, {**self._parameters, **window, "limit": limit})

    def build_unordered_count_query(self, subject: Subject, window: Parameters) -> Query:
        sql = f"SELECT count(*) FROM ({self._build_unordered_window(subject)}) k WHERE {self._build_test(subject)}"
        return _compose_query(sql, {**self._parameters, **window})

    def _build_test(self, subject: Subject | str | None, table: str | None = None) -> str:
        """Return SQL that is true if the candidate `k` from `table` meets the conditions other than `subject`."""
        conditions = [sql for other, sql in self._conditions.items() if other != subject]
        if columns := " AND ".join(sql for other, sql in self._column_conditions.items() if other != subject):
            lookup = f"(SELECT {_hide_from_planner(columns)} FROM tp.instances i WHERE i.id = k.id)"
            conditions = [columns, *conditions] if table == "instances" else [*conditions, lookup]
        if table == "jobs":
            conditions.append(_IS_FIRST_ROW_AT_NODE)
        return _hide_from_planner(" AND ".join(conditions)) if conditions else "true"

    def _build_unordered_select(self, subject: Subject, columns: str, direction: str) -> str:
        table, condition, order = self._unordered_ranges[subject]
        return f"SELECT {columns} FROM {table} WHERE {condition} ORDER BY {order} {direction}"

    def _build_unordered_window(self, subject: Subject) -> str:
        """Descending order usually reads the newest instances first, so a top-N sort discards the others at once.

        The LIMIT keeps a planner from merging the subquery into the outer query, which would discard its order.
        """
        entries = f"{self._build_unordered_select(subject, 'created_ms, id', 'DESC')} LIMIT {sys.maxsize}"
        return f"SELECT created_ms, id FROM ({entries}) u WHERE {_WINDOW.format('created_ms', 'id')}"


def _hide_from_planner(condition: str) -> str:
    return f"CASE WHEN {condition} THEN 1 ELSE 0 END = 1"


def _compose_query(sql: str, parameters: Parameters, rows: Sequence[Row] | None = None) -> Query:
    return Query("search", rows, parameters, sql)


def _compute_prefix_end(prefix: str) -> str:
    """Return the least text after all IDs that begin with `prefix`. Both databases order IDs by code point."""
    if not (stem := prefix.rstrip(chr(sys.maxunicode))):
        return chr(sys.maxunicode) * 1000
    successor = ord(stem[-1]) + 1
    return stem[:-1] + chr(0xE000 if successor == 0xD800 else successor)  # Surrogates cannot be encoded.
