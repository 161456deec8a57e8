"""The filter that selects instances, and its validated form."""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from typing import NamedTuple, TypedDict

from towpath._util.errors import InvalidValue
from towpath._util.labels import LabelValue, normalize_labels, parse_label
from towpath._util.text import abbreviate, check_name
from towpath._util.time.instants import check_range, parse_instant_ms
from towpath.core.instance import WorkflowState

_TIME_KEYS = ("created_after", "created_before", "ended_after", "ended_before")
_MILLISECONDS = re.compile(r"0|[0-9]{9,18}")
"""The command line and HTTP pass an integer as text. Eight digits are an ISO 8601 date."""


class InstanceFilter(TypedDict, total=False):
    """Selects the instances that match every key. A key whose value is None selects all.

    A time is a `datetime` with a time zone, a `date`, ISO 8601 text, or an integer of milliseconds since 1970 such as
    `created_ms`. A date, and text without an offset, are in UTC.

    Attributes:
        state: The instance is in this state.
        definition_id: It is an instance of this definition.
        definition_version: It runs this version of its definition.
        with_incidents: If True, it has an open incident.
        labels: It has each of these labels, with this value.
        requester: It was started by this requester, or is a child of such an instance.
        node_id: One of its tokens waits at this node, or has an incident there.
        id_prefix: Its ID begins with this text, which is case-sensitive and has no wildcards.
        created_after: It was created at or after this time.
        created_before: It was created before this time.
        ended_after: It ended at or after this time.
        ended_before: It ended before this time.
    """

    state: WorkflowState | str | None
    definition_id: str | None
    definition_version: str | None
    with_incidents: bool
    labels: Mapping[str, LabelValue] | None
    requester: str | None
    node_id: str | None
    id_prefix: str | None
    created_after: datetime | date | str | int | None
    created_before: datetime | date | str | int | None
    ended_after: datetime | date | str | int | None
    ended_before: datetime | date | str | int | None


class Criteria(NamedTuple):
    """A valid `InstanceFilter`, with its values in their stored form."""

    state: WorkflowState | None
    definition_id: str | None
    definition_version: str | None
    with_incidents: bool
    labels: Mapping[str, str]
    requester: str | None
    node_id: str | None
    id_prefix: str | None
    created_after_ms: int | None
    created_before_ms: int | None
    ended_after_ms: int | None
    ended_before_ms: int | None

    @property
    def has_end_range(self) -> bool:
        return self.ended_after_ms is not None or self.ended_before_ms is not None


def parse_filter(filters: InstanceFilter) -> Criteria:
    """Raise `TypeError` for an unknown key, since ignoring it would select too many instances."""
    values: Mapping[str, object] = filters
    if unknown_keys := [key for key in values if key not in InstanceFilter.__optional_keys__]:
        known_keys = ", ".join(InstanceFilter.__annotations__)
        raise TypeError(f"unexpected keyword argument {abbreviate(unknown_keys[0])}; the filters are: {known_keys}")

    def parse_name(key: str, description: str) -> str | None:
        return None if values.get(key) is None else check_name(values[key], description)

    return Criteria(
        _parse_state(filters.get("state")),
        parse_name("definition_id", "a definition id"),
        parse_name("definition_version", "a definition version"),
        _parse_incident_flag(filters.get("with_incidents")),
        _parse_labels(filters.get("labels")),
        parse_name("requester", "a requester"),
        parse_name("node_id", "a node id"),
        parse_name("id_prefix", "an id prefix"),
        *(_parse_time_ms(key, values.get(key)) for key in _TIME_KEYS),
    )


def parse_label_filter(texts: Iterable[str]) -> dict[str, str]:
    """Parse each `name=value`. Keeping one of two values for a name would select instances that lack the other."""
    labels: dict[str, str] = {}
    for name, value in map(parse_label, texts):
        if labels.setdefault(name, value) != value:
            raise InvalidValue(f"label {name!r} is given with two values, and an instance has only one")
    return labels


def _parse_state(state: object) -> WorkflowState | None:
    if state is None:
        return None
    if not isinstance(state, str) or state.upper() not in WorkflowState.__members__:
        raise InvalidValue(f"{abbreviate(state)} is not a state; use DRAFT, WAITING, SUCCEEDED, FAILED or CANCELLED")
    return WorkflowState(state.upper())


def _parse_incident_flag(flag: object) -> bool:
    """Text such as "false" is truthy, and would select the opposite of what it says."""
    if flag not in (None, False, True):
        raise InvalidValue(f"with_incidents must be True or False, not {abbreviate(flag)}")
    return bool(flag)


def _parse_labels(labels: Mapping[str, object] | None) -> dict[str, str]:
    return {} if labels is None else normalize_labels(labels)


def _parse_time_ms(key: str, time: object) -> int | None:
    try:
        match time:
            case None:
                return None
            case datetime() if time.utcoffset() is None:
                raise InvalidValue("the datetime has no time zone; give it one, as in datetime.now(UTC)")
            case date():
                return parse_instant_ms(time.isoformat())
            case str() if _MILLISECONDS.fullmatch(time):
                return check_range(int(time))
            case str():
                return parse_instant_ms(time)
            case int() if not isinstance(time, bool):
                return check_range(time)
        raise InvalidValue(f"expected a datetime, ISO 8601 text or an integer of milliseconds; got {abbreviate(time)}")
    except InvalidValue as error:
        raise InvalidValue(f"{key}: {error}") from None
