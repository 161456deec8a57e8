"""Normalizes labels to the text that is stored and searched, so that a filter matches the value that was set."""

from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

from towpath._util.errors import InvalidValue
from towpath._util.text import abbreviate, check_name
from towpath._util.values import to_json_value

MAX_LABEL_COUNT = 64
MAX_LABEL_NAME_CHARS = 64
"""With the longest value and instance ID, at four bytes a character, a row still fits in a PostgreSQL index."""
BUSINESS_KEY_LABEL = "businessKey"

type LabelValue = str | int | float | Decimal | UUID | date | time | timedelta | Enum


def check_label_name(name: object) -> str:
    """Return `name` if it is a valid label name. It has no `=`, so that `name=value` is unambiguous."""
    if isinstance(name, str) and len(name) > MAX_LABEL_NAME_CHARS:
        raise InvalidValue(f"a label name has {len(name):,} characters; the limit is {MAX_LABEL_NAME_CHARS}")
    if "=" in (text := check_name(name, "a label name")):
        raise InvalidValue(f"a label name must not contain '=': {text!r}")
    return text


def normalize_label(name: object, value: object) -> tuple[str, str]:
    """Return the stored name and value. A value has the same text as a label that is computed from it."""
    name = check_label_name(name)
    subject = f"the value of label {name!r}"
    if isinstance(value, Enum):
        value = value.value
    if not isinstance(value, str):
        if not isinstance(value, int | float | Decimal | UUID | date | time | timedelta):
            kind = "None" if value is None else type(value).__name__
            raise InvalidValue(f"{subject} must be a string, number, boolean, UUID, date or enum member, not {kind}")
        value = to_json_value(value, subject)
    if isinstance(value, bool):
        return name, "true" if value else "false"
    # JSON has one number type, so 7.0 and 7 must be the same label.
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return name, text and check_name(text, subject)


def normalize_label_updates(labels: object) -> dict[str, str | None]:
    """Normalize a mapping of labels in which None means that the label is absent."""
    return dict(
        (check_label_name(name), None) if value is None else normalize_label(name, value)
        for name, value in _check_label_mapping(labels).items()
    )


def merge_label_updates(labels: object, keyword_labels: Mapping[str, object]) -> dict[str, str | None]:
    """Normalize the arguments of a `set_labels` method. `labels` may be None."""
    return normalize_label_updates({} if labels is None else labels) | normalize_label_updates(keyword_labels)


def normalize_start_labels(labels: object) -> dict[str, str] | None:
    """Normalize the labels of a new instance, without those whose value is None. Return None if none remain."""
    if labels is None:
        return None
    return {name: value for name, value in normalize_label_updates(labels).items() if value is not None} or None


def normalize_labels(labels: object) -> dict[str, str]:
    """Normalize a mapping of labels. A value of None is an error."""
    return dict(normalize_label(name, value) for name, value in _check_label_mapping(labels).items())


def parse_label(text: str) -> tuple[str, str]:
    """Parse `name=value`, the form of a label on the command line and in a query string."""
    name, separator, value = text.partition("=")
    if not separator:
        raise InvalidValue(f"a label must have the form name=value, not {abbreviate(text)}")
    return normalize_label(name, value)


def _check_label_mapping(labels: object) -> Mapping[object, object]:
    if not isinstance(labels, Mapping):
        raise InvalidValue(f"labels must map names to values, such as {{'customer': 'X'}}; got {abbreviate(labels)}")
    if len(labels) > MAX_LABEL_COUNT:
        raise InvalidValue(f"there are {len(labels):,} labels; the limit is {MAX_LABEL_COUNT}")
    return labels
