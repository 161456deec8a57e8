"""The declared input of a definition, which every kind of start applies to its variables."""

from collections.abc import Iterator
from types import GenericAlias
from typing import Any, is_typeddict

from towpath._util.errors import InvalidValue
from towpath._util.limits import Limits
from towpath._util.values import from_json_value, to_variables
from towpath.inputs.conversion import MISSING, Conversion, TooComplex, list_errors
from towpath.inputs.errors import InputFieldError, InvalidInput, build_field_error
from towpath.inputs.schema import SET, CompiledSchema, Schema, build_schema_error
from towpath.model.definition import ModelSchema

_TOO_COMPLEX = "nests recursive alternatives or defaults of the schema too deeply to be validated"


class InputContract:
    """The compiled `inputSchema` of a definition, and its Python model if this process has it."""

    def __init__(self, definition_id: str, schema: Schema, limits: Limits) -> None:
        self._definition_id, self._limits = definition_id, limits
        self.model = schema.model if isinstance(schema, ModelSchema) else None
        self.schema = CompiledSchema(schema, has_model=self.model is not None)
        self._root = self.schema.get_conjunction([self.schema.root])
        self._is_closed = any(item.get("additionalProperties") is False for item in self._root.conjuncts)
        self.annotation = self.model or _infer_annotation(self.schema)
        """Tells `to_variables` whether a start can give sets, bytes or keys that are not strings."""

    def convert(self, variables: dict[str, Any], *, is_partial: bool = False) -> dict[str, Any]:
        """Return `variables` with their declared types and the schema's defaults, or raise `InvalidInput`.

        The result depends only on the arguments. With `is_partial`, a required variable may be absent.
        """
        converted, errors = _convert_value(self.schema, self.schema.root, variables)
        if is_partial:
            errors = [error for error in errors if not error.message.startswith(MISSING)]
        if not errors:
            return self._to_variables(converted)
        if self.model and not is_partial and errors[0].message != _TOO_COMPLEX:
            errors += self._list_other_model_errors(converted, errors)
        raise InvalidInput(self._definition_id, errors)

    def apply_model(self, converted: dict[str, Any]) -> dict[str, Any]:
        """Run the model's validators and default factories on the result of `convert`, or raise `InvalidInput`."""
        if self.model is None:
            return converted
        try:
            instance = from_json_value(converted, self.model, "the input")
        except InvalidValue as error:
            raise InvalidInput(self._definition_id, list(_list_model_errors(error))) from None
        return converted | self._to_variables(instance)

    def is_model_instance(self, context: object) -> bool:
        """Return whether the model's validators have already run on `context`."""
        return isinstance(self.model, type) and not is_typeddict(self.model) and type(context) is self.model

    def parse(
        self, variables: dict[str, Any], *, is_partial: bool = False, keeps_undeclared: bool = False
    ) -> dict[str, Any]:
        """Apply `convert`, and `apply_model` unless `is_partial`.

        With `keeps_undeclared`, a variable that the schema does not declare passes unchecked.
        """
        variables = self._root.resolve_aliases(variables)
        undeclared_names = variables.keys() - self._root.property_names if keeps_undeclared and self._is_closed else ()
        declared = {name: value for name, value in variables.items() if name not in undeclared_names}
        converted = self.convert(declared, is_partial=is_partial)
        return variables | (converted if is_partial else self.apply_model(converted))

    def _to_variables(self, value: Any) -> dict[str, Any]:
        """Defaults and validators can take a valid input past the limits, or give it a value that JSON lacks."""
        try:
            return to_variables(value, self._limits, annotation=self.annotation)
        except InvalidValue as error:
            raise InvalidInput(self._definition_id, [build_field_error((), str(error))]) from None

    def _list_other_model_errors(self, converted: Any, errors: list[InputFieldError]) -> list[InputFieldError]:
        reported_fields = {error.field for error in errors}
        try:
            self.apply_model(converted)
        except InvalidInput as error:
            return [item for item in error.fields if item.field and item.field not in reported_fields]
        return []


def check_defaults(schema: CompiledSchema) -> None:
    """Raise `InvalidDocument` for a default that its own schema rejects."""
    for path, subschema in schema.subschemas.items():
        if "default" in subschema and (errors := _convert_value(schema, subschema, subschema["default"])[1]):
            cause = ": ".join(filter(None, (errors[0].field, errors[0].message)))
            raise build_schema_error(cause, (*path, "default"))


def _infer_annotation(schema: CompiledSchema) -> Any:
    """Return an annotation that has the non-JSON types whose stored form `schema` declares."""
    annotations: set[Any] = set()
    for subschema in schema.subschemas.values():
        if subschema.get("uniqueItems") or subschema.get(SET):
            annotations.add(set)
        if subschema.get("contentEncoding") == "base64":
            annotations.add(bytes)
        if "propertyNames" in subschema:
            annotations.add(dict[int, Any])
    return GenericAlias(tuple, tuple(annotations))


def _convert_value(schema: CompiledSchema, subschema: Schema, value: Any) -> tuple[Any, list[InputFieldError]]:
    conversion = Conversion(schema)
    try:
        if schema.is_too_complex(value, subschema):
            raise TooComplex
        converted = conversion.convert(value, schema.get_conjunction([subschema]))
        if conversion.default_count and schema.is_too_complex(converted, subschema):
            raise TooComplex
    except TooComplex, RecursionError:
        return value, [InputFieldError("", _TOO_COMPLEX)]
    errors_by_field: dict[str, InputFieldError] = {}
    for error in (*conversion.errors, *list_errors(schema, subschema, converted)):
        errors_by_field.setdefault(error.field, error)
    return converted, list(errors_by_field.values())


def _list_model_errors(error: InvalidValue) -> Iterator[InputFieldError]:
    """Pydantic's exception lists each field. Those of other libraries name the first one in their text."""
    cause = error.__context__
    if list_details := getattr(cause and cause.__context__, "errors", None):
        for details in list_details():
            path = [key for key in details["loc"] if not str(key).startswith("function-")]
            yield build_field_error(path, details["msg"].removeprefix("Value error, "))
    else:
        yield build_field_error((), str(error))
