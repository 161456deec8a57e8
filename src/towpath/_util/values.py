"""Context values are JSON, in which a string may be `TypedText`. This module converts Python objects to and from it.

Only `to_json_value` and `to_variables` check their input; the other functions expect their results.
"""

import dataclasses
from base64 import b64encode
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from math import isfinite
from typing import Any
from uuid import UUID

import msgspec

from towpath._util.errors import InvalidValue
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath._util.msgspec_reading import read_with_msgspec
from towpath._util.stored_json import TypedCopies, copy_as_plain, decode_stored, encode_stored
from towpath._util.text import abbreviate, escape_unprintable, sanitize_text
from towpath._util.type_inspection import (
    ExtendedKind,
    cache_by_annotation,
    find_extended_kinds,
    format_annotation,
    get_field_annotations,
    is_pydantic_class,
    is_pydantic_record,
    needs_pydantic,
)
from towpath._util.typed_text import TypedText, create_typed_text, restore_typed_text
lazy from towpath._util.pydantic_reading import read_with_pydantic
lazy from towpath._util.pydantic_writing import (
    STANDARD_CLASSES,
    UnwritableValue,
    convert_pydantic_value,
    list_unserialized_fields,
)

MAX_INTEGER_DIGITS = 4_299
"""msgspec reads no integer of more than 4,300 characters, and counts the sign."""
INTEGER_BOUND: int = 10**MAX_INTEGER_DIGITS

encode_json = msgspec.json.Encoder(enc_hook=str.__str__).encode
"""Writes `TypedText` as plain text. `encode_stored` keeps its type."""
encode_canonical_json = msgspec.json.Encoder(enc_hook=str.__str__, order="sorted").encode
"""Sorts keys, so that equal values have equal digests."""
decode_json = msgspec.json.Decoder().decode

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_MAX_ESCAPE_BYTES = 6  # The longest escape of one character is \u0000.
_MAX_MACHINE_NUMBER_BYTES = 32
_MACHINE_INTEGER_BOUND = 2**64
_MAX_PATH_LENGTH = 12
_DECLARATION_ADVICE = "or declare its type in a field of a class or in the handler's return annotation"


def to_json_value(
    value: Any, name: str, limits: Limits = DEFAULT_LIMITS, copies: TypedCopies | None = None, annotation: Any = Any
) -> Any:
    """Return a copy of `value` as JSON, or raise `InvalidValue` with `name` and the path of the invalid item.

    The strings in `copies` get their types back. A set, bytes or a key that is not a string is accepted only if
    `annotation` or an enclosing class declares such a type, because only an annotation converts it back.
    """
    kind = type(value)
    if kind is str:
        if not copies and value.isascii() and len(value) * _MAX_ESCAPE_BYTES + 2 <= limits.value_bytes:
            return value
    elif (
        kind in _SCALAR_TYPES
        and (not value or abs(value) < _MACHINE_INTEGER_BOUND)  # This is false for NaN and infinity.
        and limits.value_bytes >= _MAX_MACHINE_NUMBER_BYTES
    ):
        return value
    return _Conversion(limits, copies, annotation).run(value, name, depth=0)


def to_variables(
    variables: Any, limits: Limits = DEFAULT_LIMITS, copies: TypedCopies | None = None, annotation: Any = Any
) -> dict[str, Any]:
    """Convert a mapping, dataclass, struct, Pydantic model or None to a context. The size limit applies to the total.

    A model's field gets the name by which the model validates it. `annotation` is as in `to_json_value`.
    """
    if variables is None:
        return {}
    # The context does not count as a level, so a variable may be nested as deeply as any other value.
    converted = _Conversion(limits, copies, annotation).run(variables, None, depth=-1)
    if not isinstance(converted, dict):
        raise InvalidValue(
            f"the context must map names to values, such as {{'amount': 120}}; got {abbreviate(variables)}"
        )
    return converted


def copy_value(value: Any, copies: TypedCopies | None = None) -> Any:
    """Return a deep copy for user code, in which `TypedText` is plain text. `copies` collects those strings."""
    if type(value) in _SCALAR_TYPES:
        return value
    return decode_json(encode_json(value)) if copies is None else copy_as_plain(value, copies)


def from_json_value(value: Any, annotation: Any, name: str, copies: TypedCopies | None = None) -> Any:
    """Return a copy of the JSON `value`, converted to the type `annotation`."""
    if annotation is Any or annotation is type(value):
        return copy_value(value, copies)
    own_copies: TypedCopies = {}
    plain = value if type(value) in _SCALAR_TYPES else copy_as_plain(value, own_copies)
    if copies is not None:
        copies |= own_copies
    try:
        read = read_with_pydantic if needs_pydantic(annotation) else read_with_msgspec
        return read(plain, annotation, own_copies)
    except (ValueError, TypeError, NameError, ArithmeticError) as error:
        reason = sanitize_text(str(error), 500)
        raise InvalidValue(f"{name} cannot be read as {format_annotation(annotation)}: {reason}") from None


class _InvalidItem(Exception):
    """Collects its path while the stack unwinds, so that no path is built for valid values."""

    def __init__(self, reason: str, *, concerns_root: bool = False) -> None:
        self.reason = reason
        self.concerns_root = concerns_root
        self.reversed_path: list[tuple[object, str | int]] = []

    def format_message(self, name: str | None) -> str:
        reason, keys, visited_ids = self.reason, [], set()
        for container, key in reversed(self.reversed_path):
            if id(container) in visited_ids:  # A cycle is first detected as excess depth or size.
                reason = "contains itself, which JSON cannot hold"
                break
            visited_ids.add(id(container))
            keys.append(key)
        else:
            if self.concerns_root:
                return f"{name or 'the context'} {reason}"
        if name is None:
            name = f"variable {escape_unprintable(sanitize_text(str(keys.pop(0)), 80))}" if keys else "the context"
        path = "".join(f"[{abbreviate(key)}]" for key in keys[:_MAX_PATH_LENGTH])
        return f"{name}{path}{'...' if len(keys) > _MAX_PATH_LENGTH else ''} {reason}"


class _UndeclaredField(msgspec.Struct):
    """The value of a field whose type, such as `Any`, could not restore a set, bytes or a key."""

    item: Any


@cache_by_annotation
def _find_undeclared_keys(cls: type) -> frozenset[str]:
    """If some fields of `cls` declare a set, bytes or a key, return the stored keys of its other fields."""
    if not find_extended_kinds(cls):
        return frozenset()
    with suppress(NameError):
        if is_pydantic_record(cls):
            fields = list_unserialized_fields(cls)
        elif issubclass(cls, msgspec.Struct):
            fields = [(field.encode_name, field.type) for field in msgspec.structs.fields(cls)]
        else:
            fields = list(get_field_annotations(cls).items())
        return frozenset(key for key, annotation in fields if not find_extended_kinds(annotation))
    return frozenset()


class _Conversion:
    """One traversal of a value. A lower bound of the size stops it early, and the encoded size is checked last."""

    __slots__ = (
        "annotations",
        "converted_by_key",
        "copies",
        "declaring_index",
        "has_shared_containers",
        "limits",
        "remaining_bytes",
    )

    def __init__(self, limits: Limits, copies: TypedCopies | None, annotation: Any) -> None:
        self.limits, self.copies = limits, copies
        self.annotations = [annotation]
        """The declared type of the root, and the class of each object that encloses the current item."""
        self.declaring_index = 0
        """The first of `annotations` that applies. Those before it declare other fields than the current one."""
        self.remaining_bytes = limits.value_bytes
        # A shared container is traversed once. Otherwise [x, x] nested 60 deep would take exponential time.
        # Each entry references the original container, so that its `id` is not reused.
        self.converted_by_key: dict[tuple[int, int], tuple[Any, int, object]] = {}
        self.has_shared_containers = False

    def run(self, value: Any, name: str | None, depth: int) -> Any:
        try:
            converted = self.convert(value, depth)
            if self.remaining_bytes < 0 or len(encode_json(converted)) > self.limits.value_bytes:
                raise self.create_size_error()
            return decode_stored(encode_stored(converted)) if self.has_shared_containers else converted
        except _InvalidItem as error:
            raise InvalidValue(error.format_message(name)) from None
        except RecursionError:
            raise InvalidValue(f"{name or 'the context'} is nested deeper than Python's recursion limit") from None

    def create_size_error(self) -> _InvalidItem:
        limit = self.limits.value_bytes
        return _InvalidItem(f"is larger than the limit of {limit:,} bytes as JSON (value_bytes)", concerns_root=True)

    def convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self.remaining_bytes -= len(value)
            if not value.isascii():
                if self.remaining_bytes < 0:
                    raise self.create_size_error()
                _check_unicode(value, "contains a lone surrogate, which is not valid Unicode")
            elif self.copies and (copied := self.copies.get(id(value))):
                return restore_typed_text(*copied)
        elif kind is int:
            if abs(value) >= _MACHINE_INTEGER_BOUND:
                if abs(value) >= INTEGER_BOUND:
                    raise _InvalidItem(f"is an integer of more than {MAX_INTEGER_DIGITS:,} digits; pass it as a string")
                self.remaining_bytes -= value.bit_length() // 4
        elif kind is float:
            if not isfinite(value):
                raise _InvalidItem(f"is {value}, which JSON cannot hold")
        elif kind is dict or kind is list:
            return self.convert_container(value, value, depth)
        elif isinstance(value, TypedText):
            self.remaining_bytes -= len(value)
        elif value is not None and kind is not bool:
            return self.convert_object(value, depth)
        return value

    def convert_object(self, value: Any, depth: int) -> Any:
        if type(value) is _UndeclaredField:
            outer_index, self.declaring_index = self.declaring_index, len(self.annotations)
            converted = self.convert(value.item, depth)
            self.declaring_index = outer_index
            return converted
        plain = _convert_shallow(value)
        if plain is value:
            return self.convert_extended_value(value, depth)
        if (keys := _find_undeclared_keys(type(value))) and type(plain) is dict:
            plain = {key: _UndeclaredField(item) if key in keys else item for key, item in plain.items()}
        self.annotations.append(type(value))
        if type(plain) in (dict, list):
            converted = self.convert_container(plain, value, depth)
        else:
            converted = self.convert(plain, depth)
        self.annotations.pop()
        return converted

    def convert_extended_value(self, value: Any, depth: int) -> Any:
        """Convert a value that only an annotation can restore."""
        advice = ""
        if isinstance(value, Set):
            if self.is_declared("set"):
                return sorted(self.convert_container(list(value), value, depth), key=_compute_sort_key)
            advice = f"; pass a list, such as sorted(...), {_DECLARATION_ADVICE}"
        elif isinstance(value, bytes | bytearray | memoryview):
            if self.is_declared("bytes"):
                if len(value) > self.remaining_bytes:
                    raise self.create_size_error()
                return self.convert(b64encode(value).decode(), depth)
            advice = f"; pass text, such as Base64, {_DECLARATION_ADVICE}"
        elif isinstance(value, STANDARD_CLASSES) and self.is_read_by_pydantic():
            return self.convert(_convert_pydantic_value(value), depth)
        raise _InvalidItem(f"is of type {type(value).__name__}, which JSON cannot hold{advice}")

    def is_declared(self, kind: ExtendedKind) -> bool:
        return any(kind in find_extended_kinds(annotation) for annotation in self.annotations[self.declaring_index :])

    def is_read_by_pydantic(self) -> bool:
        with suppress(NameError):
            return any(map(needs_pydantic, reversed(self.annotations)))
        return False

    def convert_key(self, key: Any, mapping: dict[Any, Any], converted: dict[str, Any]) -> str:
        """Return `key` of `mapping` as text. `converted` has the keys that precede it."""
        if isinstance(key, str):
            text = str.__str__(key)
        elif not self.is_declared("key"):
            raise _InvalidItem(
                f"has the key {abbreviate(key)}; JSON keys must be strings, so convert it {_DECLARATION_ADVICE}"
            )
        else:
            remaining_bytes, plain = self.remaining_bytes, self.convert(key, 0)
            self.remaining_bytes = remaining_bytes
            if type(plain) is not int and not isinstance(plain, str):
                raise _InvalidItem(f"has the key {abbreviate(key)}, which cannot be stored as a JSON key")
            text = str(plain)
            if text in converted or text in mapping:
                raise _InvalidItem(f"has two keys that are both stored as {abbreviate(text)}")
        _check_unicode(text, "has a key with a lone surrogate, which is not valid Unicode")
        return text

    def convert_container(self, container: Any, original: object, depth: int) -> Any:
        cache_key = (id(original), depth)
        if cache_key in self.converted_by_key:
            converted, size, _ = self.converted_by_key[cache_key]
            self.remaining_bytes -= size
            self.has_shared_containers = True
            return converted
        if depth >= self.limits.nesting:
            raise _InvalidItem(f"is nested deeper than the limit of {self.limits.nesting} levels (nesting)")
        bytes_before = self.remaining_bytes
        self.remaining_bytes -= 2 * len(container)  # Each item takes a separator and at least one byte.
        if self.remaining_bytes < 0:
            raise self.create_size_error()
        convert, item_depth = self.convert, depth + 1
        if type(container) is list:
            converted = []
            try:
                for item in container:
                    converted.append(convert(item, item_depth))
            except _InvalidItem as error:
                error.reversed_path.append((original, len(converted)))
                raise
        else:
            converted = {}
            for key, item in container.items():
                if type(key) is not str or not key.isascii():
                    key = self.convert_key(key, container, converted)
                self.remaining_bytes -= len(key)
                try:
                    converted[key] = convert(item, item_depth)
                except _InvalidItem as error:
                    error.reversed_path.append((original, key))
                    raise
        self.converted_by_key[cache_key] = (converted, bytes_before - self.remaining_bytes, original)
        return converted


def _check_unicode(text: str, reason: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _InvalidItem(reason) from None


def _compute_sort_key(item: Any) -> tuple[int, Any]:
    """Order the items of a set, whose iteration order varies by process."""
    if isinstance(item, str):
        return 1, item
    return (0, item) if isinstance(item, int | float) else (2, encode_canonical_json(item))


def _convert_pydantic_value(value: Any) -> Any:
    try:
        return convert_pydantic_value(value)
    except UnwritableValue as error:
        raise _InvalidItem(sanitize_text(str(error), 500)) from None


def _convert_shallow(value: Any) -> Any:
    """Convert the outermost level of `value` to a JSON type. Return `value` itself if its type has no conversion."""
    if is_pydantic_record(type(value)):
        return _convert_pydantic_value(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, msgspec.Struct):
        return _convert_struct(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Decimal) and not value.is_finite():
        raise _InvalidItem(f"is {value}, which JSON cannot hold")
    if isinstance(value, Decimal | date | time | timedelta):
        return create_typed_text(value)
    if isinstance(value, UUID):
        return str(value)
    for base, to_base in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(value, base):
            return to_base(value)  # type: ignore[arg-type]
    return _convert_pydantic_value(value) if is_pydantic_class(type(value)) else value


def _convert_struct(struct: msgspec.Struct) -> dict[str, Any] | list[Any]:
    """Return the fields in the form that `msgspec.convert` accepts."""
    config = struct.__struct_config__
    fields: dict[str, Any] = {} if config.tag_field is None else {config.tag_field: config.tag}
    for key, item in zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True):
        if item is not msgspec.UNSET or config.array_like:
            fields[key] = item
    return list(fields.values()) if config.array_like else fields
