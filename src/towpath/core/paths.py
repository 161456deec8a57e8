"""Reads and writes variables by dotted path. A write copies the containers on its path, because history shares them.

An overlay holds values by dotted path that shadow the underlying variables. No key of an overlay is within another.
A non-interrupting branch has one for its event's payload, and a concurrent iteration has one for what it wrote.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any, Self

from towpath._util.limits import DEFAULT_LIMITS
from towpath._util.stored_json import has_typed_text
from towpath._util.text import abbreviate
from towpath._util.typed_text import preserve_types
from towpath.core.faults import Fault
from towpath.expressions.jsonlogic import ABSENT, get_at_path

_JSON_TYPE_NAMES = {bool: "a boolean", int: "a number", float: "a number", list: "a list without that index"}


class WriteKind(Enum):
    """Decides what the other iterations of a concurrent multi-instance node see of a write."""

    ASSIGNMENT = auto()
    RESULT = auto()
    """A node's result variable or output, which no other iteration sees."""
    ACCUMULATION = auto()
    """An assignment that reads the variable that it writes."""


class Target(str):
    """A key in a dict of updates that is a dotted path or has a `kind`. A plain `str` is a literal name to assign."""

    __slots__ = ("kind", "segments")
    kind: WriteKind
    segments: list[str]

    def __new__(cls, name: str, kind: WriteKind = WriteKind.ASSIGNMENT, *, is_path: bool = True) -> Self:
        target = super().__new__(cls, name)
        target.kind, target.segments = kind, name.split(".") if is_path else [name]
        return target


def parse_target(name: str) -> str:
    """Return the key for a variable that a definition names. A name without a dot stays on the fast path."""
    return Target(name) if "." in name else name


def get_segments(name: str) -> list[str]:
    return name.segments if type(name) is Target else [name]


def is_within(path: str, ancestor: str) -> bool:
    """Whether `path` is `ancestor` or leads through it."""
    return path == ancestor or path.startswith(f"{ancestor}.")


def paths_overlap(first: str, second: str) -> bool:
    return is_within(first, second) or is_within(second, first)


def get_variable(variables: dict[str, Any], path: str, default: Any) -> Any:
    """Return the variable named `path`, else the value at that dotted path, else `default`."""
    value = variables[path] if path in variables else get_at_path(variables, path)
    return default if value is ABSENT else value


def require_variable(variables: dict[str, Any], path: str, field: str) -> Any:
    if (value := get_variable(variables, path, ABSENT)) is ABSENT:
        raise Fault(f"{field} names the variable {path!r}, which is absent", code="UNUSABLE_VALUE")
    return value


def select_variables(variables: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """Build a payload. An absent variable is omitted, so that the default of a handler's parameter applies."""
    return {
        path: value
        for path in paths
        if (value := variables[path] if path in variables else get_at_path(variables, path)) is not ABSENT
    }


def read_correlation_key(variables: dict[str, Any], path: str | None) -> str | None:
    if not path:
        return None
    value = require_variable(variables, path, "correlationKey")
    if not (isinstance(value, str) or type(value) is int):
        type_name = "null" if value is None else type(value).__name__
        raise Fault(f"correlationKey {path!r} must be a string or an integer, not {type_name}", code="UNUSABLE_VALUE")
    return str(value)


def preserve_variable_types(variables: Mapping[str, Any], updates: dict[str, Any]) -> dict[str, Any]:
    """Return `updates`, with each string typed like the date or decimal that it replaces in `variables`."""
    for name, value in updates.items():
        if type(value) in (str, dict, list):
            old_value = read_target(variables, name)
            if old_value and old_value is not ABSENT and has_typed_text(old_value):
                updates = {**updates, name: preserve_types(old_value, value)}
    return updates


def read_target(variables: Mapping[str, Any], name: str) -> Any:
    """Return the value that a write to `name` replaces, or `ABSENT`."""
    return get_at_path(variables, name) if len(get_segments(name)) > 1 else variables.get(name, ABSENT)


def write_target(variables: dict[str, Any], name: str, value: Any) -> None:
    """Mutate the dict `variables`, but none of the containers in it. An absent or null container becomes an object."""
    root, *segments = get_segments(name)
    if segments and name in variables:
        # Readers prefer a variable that has the dotted name itself, so it must not keep an older value.
        variables[str(name)] = value
    variables[str(root)] = replace_at(variables.get(root), segments, value, name)


def apply_updates(variables: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `variables` with `updates` written in order."""
    updated = dict(variables)
    for name, value in updates.items():
        write_target(updated, name, value)
    return updated


def expand_updates(variables: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
    """Return the whole new value of each variable that `updates` change."""
    roots = (name for target in updates for name in (get_segments(target)[0], str(target)))
    return apply_updates({name: variables[name] for name in roots if name in variables}, updates)


def replace_at(container: Any, segments: list[str], value: Any, path: str) -> Any:
    """Return a copy of `container` with `value` at `segments`, which are the last segments of `path`."""
    if not segments:
        return value
    if len(segments) > DEFAULT_LIMITS.nesting:
        raise Fault(
            f"cannot write {abbreviate(path)}: it has over {DEFAULT_LIMITS.nesting} segments", code="UNUSABLE_VALUE"
        )
    key, *remaining = segments
    if container is None or type(container) is dict:
        return {**(container or {}), key: replace_at(container and container.get(key), remaining, value, path)}
    if type(container) is list and key.isdigit() and (item := get_at_path(container, key)) is not ABSENT:
        items = container.copy()
        items[int(key)] = replace_at(item, remaining, value, path)
        return items
    parent, type_name = path.rsplit(".", len(segments))[0], _JSON_TYPE_NAMES.get(type(container), "a string")
    raise Fault(
        f"cannot write {abbreviate(path)}: {abbreviate(parent)} is {type_name}, not an object", code="UNUSABLE_VALUE"
    )


def apply_overlay(variables: dict[str, Any], overlay: Mapping[str, Any]) -> None:
    """Mutate the dict `variables`, but none of the containers in it."""
    for path, value in overlay.items():
        if "." not in path or path in variables:
            variables[path] = value
        else:
            root, *segments = path.split(".")
            variables[root] = _force_at(variables.get(root), segments, value)


def hide_paths(variables: dict[str, Any], paths: Iterable[str]) -> None:
    for path in paths:
        if path in variables:
            del variables[path]
        elif "." in path:
            variables |= _remove_at(variables, path.split("."))


def widen_write(overlay: Mapping[str, Any], name: str, value: Any) -> tuple[str, Any]:
    """Turn a write inside one of the overlay's values into a write of that whole value."""
    if len(segments := get_segments(name)) > 1:
        for path, container in overlay.items():
            if name.startswith(f"{path}."):
                return Target(path), replace_at(container, segments[path.count(".") + 1 :], value, name)
    return name, value


def extend_overlay(overlay: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """Return a copy of `overlay` that has `value` at `name`."""
    name, value = widen_write(overlay, name, value)
    return {path: old for path, old in overlay.items() if not is_within(path, name)} | {str(name): value}


def _force_at(container: Any, segments: list[str], value: Any) -> Any:
    """Unlike `replace_at` this cannot fail: another branch may have replaced a container on the path since."""
    if not segments:
        return value
    key, *remaining = segments
    if type(container) is list and key in map(str, range(len(container))):
        return replace_at(container, [key], _force_at(container[int(key)], remaining, value), key)
    members = container if type(container) is dict else {}
    return members | {key: _force_at(members.get(key), remaining, value)}


def _remove_at(container: Any, segments: list[str]) -> Any:
    key, *remaining = segments
    if type(container) is not dict or key not in container:
        return container
    if remaining:
        return container | {key: _remove_at(container[key], remaining)}
    return {name: value for name, value in container.items() if name != key}
