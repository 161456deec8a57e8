"""Converts a JSON value to an annotation that msgspec supports."""

from functools import partial
from typing import Any

import msgspec
from msgspec import inspect as types

from towpath._util.stored_json import TypedCopies
from towpath._util.type_inspection import cache_by_annotation
from towpath._util.typed_text import DateTimeText, DecimalText, restore_typed_text

get_type_info = cache_by_annotation(types.type_info)


def read_with_msgspec(plain: Any, annotation: Any, copies: TypedCopies) -> Any:
    """Return `plain` as `annotation`. `copies` has the strings in `plain` that stand for typed values."""
    if copies:
        plain = _restore_annotated_values(plain, get_type_info(annotation), copies)
    return msgspec.convert(plain, annotation, str_keys=True)


def _restore_annotated_values(value: Any, expected: types.Type, copies: TypedCopies) -> Any:
    """Return `value` with the object behind each typed copy where `expected` asks for it, because text has no zone."""
    restore = partial(_restore_annotated_values, copies=copies)
    members = expected.types if isinstance(expected, types.UnionType) else (expected,)
    typed = restore_typed_text(*copied) if (copied := copies.get(id(value))) else value
    for member in members:
        match member, typed:
            case types.Metadata(), _:
                return restore(value, member.type)
            case (types.DateTimeType(), DateTimeText()) | (types.DecimalType(), DecimalText()):
                return typed.value
            case types.FloatType(), DecimalText():
                return float(value)
            case types.CollectionType(), list():
                return [restore(item, member.item_type) for item in value]
            case types.TupleType(), list() if len(value) == len(member.item_types):
                return [*map(restore, value, member.item_types, strict=True)]
            case types.DictType(), dict():
                return {key: restore(item, member.value_type) for key, item in value.items()}
            case types.NamedTupleType(), list() if len(value) == len(member.fields):
                return [*map(restore, value, (field.type for field in member.fields), strict=True)]
            case types.StructType(tag=tag, tag_field=str(tag_field)), dict() if value.get(tag_field, tag) != tag:
                continue
            case types.StructType() | types.DataclassType() | types.TypedDictType(), dict():
                field_types = {field.encode_name: field.type for field in member.fields}
                return {key: restore(item, field_types.get(key, types.AnyType())) for key, item in value.items()}
    return value
