"""Checks and escapes users' text for database columns, terminals and error messages."""

import re
import reprlib
from collections.abc import Iterable

from towpath._util.errors import InvalidValue

MAX_NAME_CHARS = 256
QUOTED_CHARS = 80

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_INVALID_NAME_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# This also covers Unicode line separators, and the bidirectional marks that reorder a terminal's output.
_UNPRINTABLE_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_text(text: str, max_chars: int = 10_000) -> str:
    """Replace what a database cannot store. Long text is cut in the middle, because a traceback's ends matter most."""
    if len(text) > max_chars:
        separator = " [...] "[:max_chars]
        tail_length = (max_chars - len(separator)) // 2
        text = text[: max_chars - len(separator) - tail_length] + separator + text[len(text) - tail_length :]
    return _SURROGATE.sub("\ufffd", text).replace("\0", "\ufffd")


def escape_unprintable(text: str) -> str:
    """Return `text` as one line, with control characters and line breaks escaped."""
    return _UNPRINTABLE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def abbreviate(value: object) -> str:
    """Return a short `repr` for an error message. `format_json_value` does the same in JSON syntax."""
    formatter = reprlib.Repr()
    formatter.maxstring = formatter.maxother = QUOTED_CHARS
    formatter.maxlevel = 2
    try:
        return escape_unprintable(formatter.repr(value))
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a value too long to show"


def check_name(text: object, description: str) -> str:
    """Return `text` if it is a valid ID or name. `description` is the subject of the error message."""
    if not isinstance(text, str):
        raise InvalidValue(f"{description} must be a string, not {type(text).__name__}: {abbreviate(text)}")
    if not text:
        raise InvalidValue(f"{description} must not be empty")
    if len(text) > MAX_NAME_CHARS:
        raise InvalidValue(f"{description} has {len(text):,} characters; the limit is {MAX_NAME_CHARS}")
    if _INVALID_NAME_CHARACTER.search(text):
        raise InvalidValue(f"{description} must not contain control characters or lone surrogates: {abbreviate(text)}")
    return str.__str__(text)  # This converts a subclass, such as an enum member, to `str`.


def check_actor_name(actor: str | None) -> str | None:
    return None if actor is None else check_name(actor, "an actor")


def check_group_names(groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(check_name(group, "a group") for group in ([groups] if isinstance(groups, str) else groups))
