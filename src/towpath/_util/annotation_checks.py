"""Finds the annotations that no stored value can satisfy, before a handler runs.

Each check raises `TypeError` with the cause, or `NameError` if the annotation uses a name that is not defined yet.
"""

import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Number
from types import NoneType, UnionType
from typing import Annotated, Any, TypeGuard, TypeIs, get_args, get_origin
from uuid import UUID

import msgspec
from msgspec import inspect as types

from towpath._util.msgspec_reading import get_type_info
from towpath._util.type_inspection import (
    get_class,
    get_field_annotations,
    is_pydantic_class,
    is_pydantic_record,
    list_type_arguments,
    needs_pydantic,
    walk_annotation,
)
lazy from towpath._util.pydantic_reading import check_schema, get_validator
lazy from towpath._util.pydantic_writing import SECRET_REASON, STANDARD_CLASSES, get_record_writer, is_secret_class

_JSON_CLASSES = (str, int, float, bool, list, dict, NoneType)
_KEY_CLASSES = (str, int, Enum, UUID, Decimal, date, time, timedelta, bytes)
_WRITABLE_CLASSES = (*_JSON_CLASSES, *_KEY_CLASSES, tuple, Mapping, Set, bytearray, memoryview, msgspec.Struct)


def check_readable(annotation: Any) -> None:
    """Check that a JSON value can be converted to `annotation`."""
    if annotation is Any or annotation in _JSON_CLASSES:
        return
    if needs_pydantic(annotation):
        check_schema(annotation)
        _check_struct_fields(annotation)
    else:
        try:
            msgspec.json.Decoder(annotation)
        except RecursionError:
            raise TypeError("a type alias can refer to itself only through a class; use Any") from None
        _check_type_info(get_type_info(annotation), set())


def _check_struct_fields(annotation: Any) -> None:
    """Pydantic's schema ends at a struct, whose fields are converted one by one."""
    for part in walk_annotation(annotation):
        if isinstance(part, type) and issubclass(part, msgspec.Struct):
            for field in msgspec.structs.fields(part):
                if field.required:
                    (check_schema if needs_pydantic(field.type) else check_readable)(field.type)


def _check_type_info(info: Any, visited_ids: set[int]) -> None:
    """msgspec accepts any class as an annotation, and then requires the JSON value to be an instance of it."""
    if id(info) in visited_ids:
        return
    visited_ids.add(id(info))
    if isinstance(info, types.CustomType) and not _is_json_base_class(get_class(info.cls) or object):
        raise TypeError(f"a JSON value cannot be converted to {getattr(info.cls, '__name__', info.cls)}")
    if isinstance(info, tuple):
        for item in info:
            _check_type_info(item, visited_ids)
    elif isinstance(info, types.Type) or (isinstance(info, types.Field) and info.required):
        _check_type_info(msgspec.structs.astuple(info), visited_ids)


def _is_json_base_class(cls: type) -> bool:
    return any(isinstance(json_class(), cls) for json_class in _JSON_CLASSES)


def check_writable(annotation: Any) -> None:
    """Check that a handler's result of type `annotation` can be stored."""
    if (cls := get_class(annotation)) and issubclass(cls, Awaitable):  # The result of a plain function is awaited.
        annotation = (get_args(annotation) or (Any,))[-1]
    _check_result_type(annotation, needs_pydantic(annotation), {})


def _check_result_type(annotation: Any, has_pydantic: bool, visited: dict[int, Any]) -> None:
    if id(annotation) in visited or annotation is msgspec.UnsetType or get_origin(annotation) in (TypeGuard, TypeIs):
        return
    visited[id(annotation)] = annotation
    parts = list_type_arguments(annotation)
    if get_origin(annotation) is Annotated:
        if any(type(item).__name__ in ("PlainSerializer", "WrapSerializer") for item in annotation.__metadata__):
            return
    elif (cls := get_class(annotation)) and cls not in (Any, UnionType):
        if is_pydantic_record(cls):
            parts += _list_stored_field_types(cls)
        else:
            _check_result_class(cls, has_pydantic)
            parts += get_field_annotations(cls).values()
        key_class = get_class(parts[0]) if issubclass(cls, Mapping) and get_args(annotation) else None
        if key_class and issubclass(key_class, float | bool | tuple | frozenset):
            raise TypeError(f"a key of type {key_class.__name__} cannot be stored as a JSON key")
    for part in parts:
        _check_result_type(part, has_pydantic, visited)


def _list_stored_field_types(cls: Any) -> list[Any]:
    get_validator(cls)  # It raises `NameError` for a forward reference that is not defined yet.
    writer = get_record_writer(cls)
    if writer.lost_fields:
        raise TypeError(f"{cls.__name__} {writer.describe_lost_field()}")
    if writer.is_serialized_whole:
        return []
    names = (
        writer.paths.keys() - writer.serialized_fields if writer.paths else cls.__pydantic_fields__.keys() & {"root"}
    )
    return [cls.__pydantic_fields__[name].annotation for name in sorted(names)]


def _check_result_class(cls: type, has_pydantic: bool) -> None:
    if has_pydantic and is_secret_class(cls):
        raise TypeError(f"{cls.__name__} {SECRET_REASON}")
    is_interface = inspect.isabstract(cls) or getattr(cls, "_is_protocol", False)
    if cls in (object, Number) or (is_interface and cls not in (Callable, Iterator) and Iterator not in cls.__bases__):
        return
    if not (_has_writable_subclass(cls) or (has_pydantic and issubclass(cls, STANDARD_CLASSES))):
        raise TypeError(f"a value of type {cls.__name__} cannot be stored as JSON")


def _has_writable_subclass(cls: type) -> bool:
    if issubclass(cls, _WRITABLE_CLASSES) or dataclasses.is_dataclass(cls) or is_pydantic_class(cls):
        return True
    return cls.__module__ not in ("builtins", "collections.abc") and any(
        map(_has_writable_subclass, type.__subclasses__(cls))
    )
