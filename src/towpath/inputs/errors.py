"""The exception for start variables that do not match the definition's input."""

from collections.abc import Sequence
from functools import reduce

from msgspec import Struct

from towpath._util.errors import InvalidValue
from towpath._util.json_documents import join_path
from towpath._util.text import escape_unprintable, sanitize_text

type ValuePath = tuple[str | int, ...]

_MAX_DESCRIBED_FIELDS = 50
_MAX_MESSAGE_CHARS = 300


class InputFieldError(Struct, frozen=True):
    """One invalid field of a start.

    Attributes:
        field: Its path, such as `items[0].price`. It is empty if the error concerns the input as a whole.
        message: The cause.
    """

    field: str
    message: str


class InvalidInput(InvalidValue):
    """The start variables do not match the definition's input. Nothing was stored.

    Attributes:
        definition_id: The ID of the definition.
        fields: An `InputFieldError` for each invalid field.
    """

    code = "INVALID_INPUT"

    def __init__(self, definition_id: str, fields: Sequence[InputFieldError]) -> None:
        self.definition_id, self.fields = definition_id, list(fields)
        causes = [": ".join(filter(None, (item.field, item.message))) for item in fields[:_MAX_DESCRIBED_FIELDS]]
        more = f" (and {len(fields) - len(causes):,} more)" if len(fields) > len(causes) else ""
        super().__init__(f"invalid input for {definition_id!r}: {'; '.join(causes)}{more}")


def format_path(path: Sequence[str | int], root: str = "") -> str:
    return reduce(join_path, path, root)


def build_field_error(path: Sequence[str | int], message: str) -> InputFieldError:
    return InputFieldError(format_path(path), escape_unprintable(sanitize_text(message, _MAX_MESSAGE_CHARS)))
