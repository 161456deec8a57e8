"""Lets a FastAPI route return the structs of the public API."""

from functools import cache
from typing import TYPE_CHECKING, Any, get_origin

import msgspec
lazy import pydantic_core


class _ResultStruct(msgspec.Struct):
    """The base class of results. Pydantic and FastAPI serialize one as an object with a key for each field."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """FastAPI calls `vars` on the result of a route that has no response model."""
        return msgspec.structs.asdict(self)

    @property
    def __pydantic_serializer__(self) -> Any:
        """Pydantic uses it for a value that is annotated `Any`."""
        return _get_untyped_serializer()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        schemas = pydantic_core.core_schema
        annotation = source if get_origin(source) is cls else cls
        fields = {
            field.name: schemas.typed_dict_field(handler.generate_schema(field.type), required=field.required)
            for field in msgspec.structs.fields(annotation)
        }
        fields_schema = schemas.typed_dict_schema(fields)

        def validate(value: Any, validate_fields: Any) -> Any:
            return cls(**validate_fields(vars(value) if isinstance(value, cls) else value))

        def serialize(value: Any, serialize_fields: Any) -> Any:
            if not isinstance(value, cls):  # A union tries each of its members.
                raise pydantic_core.PydanticSerializationUnexpectedValue(f"expected {cls.__name__}")
            return serialize_fields(vars(value))

        return schemas.no_info_wrap_validator_function(
            validate,
            fields_schema,
            ref=str(annotation) if annotation is not cls else f"{cls.__module__}.{cls.__name__}",
            serialization=schemas.wrap_serializer_function_ser_schema(serialize, schema=fields_schema),
        )


@cache
def _get_untyped_serializer() -> Any:
    schemas = pydantic_core.core_schema
    return pydantic_core.SchemaSerializer(
        schemas.any_schema(serialization=schemas.plain_serializer_function_ser_schema(vars))
    )


if TYPE_CHECKING:
    # A type checker lets only `Struct` itself have both frozen and mutable subclasses.
    from msgspec import Struct as ResultStruct
else:
    ResultStruct = _ResultStruct

__all__ = ["ResultStruct"]
