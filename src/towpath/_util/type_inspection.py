"""Answers questions about type annotations, without importing Pydantic."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Set
from functools import wraps
from importlib.util import find_spec
from typing import Annotated, Any, Literal, TypeAliasType, TypeVar, get_args, get_origin, get_type_hints

import msgspec

type ExtendedKind = Literal["set", "bytes", "key"]
"""A value that only an annotation can restore from JSON: a set, bytes, or a mapping key that is not a string."""

_PYDANTIC_PACKAGES = frozenset({"pydantic", "pydantic_core", "annotated_types"})


def cache_by_annotation[T](function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache by identity, because an annotation can be unhashable, and `A | B` equals `B | A` but converts otherwise."""
    results: dict[int, tuple[Any, T]] = {}

    @wraps(function)
    def get_result(annotation: Any) -> T:
        if (entry := results.get(id(annotation))) is None:
            if len(results) >= 4096:
                results.clear()
            entry = results[id(annotation)] = annotation, function(annotation)
        return entry[1]

    return get_result


def get_class(annotation: Any) -> type | None:
    """Return `list` for `list` and for `list[int]`, and None for an annotation that names no class."""
    origin = get_origin(annotation) or annotation
    return origin if isinstance(origin, type) else None


def format_annotation(annotation: Any) -> str:
    """Return `annotation` for an error message, without the metadata of `Annotated`."""
    if get_origin(annotation) is Annotated:
        return format_annotation(get_args(annotation)[0])
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def is_pydantic_record(cls: type) -> bool:
    """Return whether `cls` is a Pydantic model or a Pydantic dataclass."""
    return hasattr(cls, "__pydantic_fields__")


@cache_by_annotation
def is_pydantic_class(cls: type) -> bool:
    """Return whether Pydantic defines `cls` or a base class, or `cls` implements Pydantic's protocol."""
    if is_pydantic_record(cls) or any(base.__module__.partition(".")[0] in _PYDANTIC_PACKAGES for base in cls.__mro__):
        return True
    return hasattr(cls, "__get_pydantic_core_schema__") and not issubclass(cls, msgspec.Struct)


def get_field_annotations(cls: type) -> dict[str, Any]:
    """Return the fields of a dataclass, struct, TypedDict or named tuple. Raise `NameError` for an undefined name."""
    if dataclasses.is_dataclass(cls):
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    if issubclass(cls, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(cls)}
    if hasattr(cls, "__required_keys__") or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return get_type_hints(cls, include_extras=True)
    return {}


def list_type_arguments(annotation: Any) -> list[Any]:
    """Return the annotations that `annotation` is composed of, without the fields of a class."""
    origin, arguments = get_origin(annotation), [*get_args(annotation)]
    if origin is Literal:
        return []
    if origin is Annotated:
        return arguments[:1]
    if isinstance(alias := origin or annotation, TypeAliasType):
        return [alias.__value__, *arguments]
    return [annotation.__supertype__] if hasattr(annotation, "__supertype__") else arguments


def walk_annotation(annotation: Any, is_leaf: Callable[[type], bool] | None = None) -> Iterator[Any]:
    """Yield `annotation` and each annotation in it, including the fields of each class that is not a leaf."""
    stack, visited = [annotation], {}
    while stack:
        if id(current := stack.pop()) in visited:
            continue
        visited[id(current)] = current
        yield current
        stack += list_type_arguments(current)
        if (cls := get_class(current)) is None or (is_leaf and is_leaf(cls)):
            continue
        if cls is not current:
            stack.append(cls)
        elif is_pydantic_record(cls):
            stack += (field.annotation for field in cls.__pydantic_fields__.values())
        else:
            stack += get_field_annotations(cls).values()


@cache_by_annotation
def needs_pydantic(annotation: Any) -> bool:
    """Return whether `annotation` has a type or a constraint that only Pydantic can validate."""
    for part in walk_annotation(annotation):
        if get_origin(part) is Annotated and any(is_pydantic_class(type(item)) for item in part.__metadata__):
            return find_spec("pydantic") is not None  # A program can use `annotated_types` without Pydantic.
        if isinstance(part, type) and is_pydantic_class(part):
            return True
    return False


@cache_by_annotation
def find_extended_kinds(annotation: Any) -> frozenset[ExtendedKind]:
    """Return the kinds of non-JSON values that `annotation` declares, at any depth."""
    kinds: set[ExtendedKind] = set()
    try:
        parts = list(walk_annotation(annotation))
    except NameError:  # A field's type is local to a function, or imported only for type checking.
        return frozenset({"set", "bytes", "key"})
    for part in parts:
        if isinstance(part, TypeVar):
            kinds |= {"set", "bytes", "key"}
        elif (cls := get_class(part)) is None:
            continue
        elif issubclass(cls, Set):
            kinds.add("set")
        elif issubclass(cls, bytes | bytearray | memoryview):
            kinds.add("bytes")
        elif issubclass(cls, Mapping) and get_args(part)[:1] not in ((), (str,), (Any,)):
            kinds.add("key")
    return frozenset(kinds)
