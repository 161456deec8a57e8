"""Base classes and field types of the definition structs, their names in files, and the variables they read."""

from collections.abc import Iterator
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from towpath._util.text import MAX_NAME_CHARS

_ACRONYMS = {"id": "ID", "ids": "IDs"}
NO_CONTROL_CHARACTERS = r"^[^\x00-\x1f\x7f-\x9f]*$(?!\n)"

Expression = dict[str, Any]
"""A JSONLogic object in a field that otherwise holds a constant."""
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS, pattern=NO_CONTROL_CHARACTERS)]
"""A string that is safe in an indexed column and a log line. The validator reports a required one that is empty."""
Identifier = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS, pattern=NO_CONTROL_CHARACTERS)]
"""A `Name` that cannot be empty."""
Count = Annotated[int, Meta(ge=0)]
PositiveCount = Annotated[int, Meta(ge=1)]


def describe(description: str) -> Meta:
    """Return the `Annotated` metadata that gives a field its description in the JSON Schema."""
    return Meta(description=description)


def get_serialized_name(field: str) -> str:
    """Return the name that `field` has in a file, such as `sourceNodeID` for `source_node_id`."""
    first, *rest = field.split("_")
    return first + "".join(_ACRONYMS.get(word, word.capitalize()) for word in rest)


class Record(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, rename=get_serialized_name
):
    """Base class of the immutable structs that are read from users' documents."""


class Described(Record, frozen=True, kw_only=True):
    """Documentation fields of a definition, node or edge. They do not affect execution."""

    name: Annotated[str | None, describe("A display name.")] = None
    description: Annotated[str | None, describe("A longer explanation for readers.")] = None
    metadata: Annotated[dict[str, Any] | None, describe("Any JSON object, for your own tools.")] = None


class Configurable[Config](Protocol):
    """A node that has a `config`, for annotations such as `Configurable[TaskConfig]`."""

    @property
    def config(self) -> Config:
        """The settings that are specific to the node's type."""


def find_read_paths(rule: Any) -> Iterator[str]:
    """Yield the dotted path of each `var` in `rule`, unless that path is computed."""
    pending = [rule]
    while pending:
        rule = pending.pop()
        if isinstance(rule, list):
            pending += rule
        elif isinstance(rule, dict):
            path = rule.get("var")
            if isinstance(path := path[0] if isinstance(path, list) and path else path, str):
                yield path
            pending += rule.values()
