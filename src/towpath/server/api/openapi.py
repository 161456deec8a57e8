"""Configures Litestar's OpenAPI generator to describe the API as `ApiRequest` and `ApiResponse` implement it."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
from litestar import Litestar, Router
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.openapi.spec import Components, Schema, SecurityScheme
from litestar.plugins import OpenAPISchemaPlugin
from litestar.typing import FieldDefinition
from litestar.utils.typing import make_non_optional_union

from towpath._util.values import decode_json, encode_json
from towpath.core.view import WorkflowInstance
from towpath.model.base import get_serialized_name
from towpath.presentation.json_forms import Instance
from towpath.server.api.definitions import Definition
from towpath.server.api.messages import SIGNATURE_HEADERS
from towpath.server.problems import PROBLEM_JSON, Problem

_REFERENCE_PREFIX = "#/components/schemas/"
_DOCUMENTED_TYPES: dict[object, Any] = {WorkflowInstance: Instance, bytes: str}


@dataclass
class _MsgspecSchema(Schema):
    annotation: Any = None

    def to_schema(self) -> dict[str, Any]:
        [schema], _ = _generate_schemas([self.annotation])
        return schema | {key: value for key, value in super().to_schema().items() if key != "annotation"}


class _MsgspecSchemaPlugin(OpenAPISchemaPlugin):
    """Takes all schemas from msgspec. Litestar's own omit `additionalProperties` and the constraints of array items."""

    def __init__(self) -> None:
        self.annotations: list[Any] = [Problem, Definition]

    def is_plugin_supported_field(self, field_definition: FieldDefinition) -> bool:
        return True

    def to_openapi_schema(self, field_definition: FieldDefinition, schema_creator: object) -> Schema:
        annotation = _DOCUMENTED_TYPES.get(field_definition.annotation, field_definition.annotation)
        if field_definition.is_optional:  # An optional query parameter is omitted, never null.
            annotation = make_non_optional_union(annotation)
        self.annotations.append(annotation)
        return _MsgspecSchema(annotation=annotation)


def generate_openapi_document(router: Router) -> dict[str, Any]:
    security_schemes = {"token": SecurityScheme("http", scheme="bearer")} | {
        name: SecurityScheme("apiKey", "See Standard Webhooks.", name, "header") for name in SIGNATURE_HEADERS
    }
    config = OpenAPIConfig(
        "Towpath",
        version("towpath"),
        components=Components(security_schemes=dict(security_schemes)),
        security=[{"token": []}],
        operation_id_creator=_build_operation_id,
        use_handler_docstrings=True,
    )
    plugin = _MsgspecSchemaPlugin()
    document = Litestar(
        [router], openapi_config=config, plugins=[plugin], logging_config=None
    ).openapi_schema.to_schema()
    _, schemas = _generate_schemas(plugin.annotations)
    for schema in schemas.values():
        if "properties" in schema:  # `to_wire` renames fields in the same way.
            schema["properties"] = {get_serialized_name(name): value for name, value in schema["properties"].items()}
            schema["required"] = [get_serialized_name(name) for name in schema["required"]]
    document["components"]["schemas"] = dict(sorted(schemas.items()))
    for path_item in document["paths"].values():
        path_item.pop("head", None)
        for operation in path_item.values():
            _correct_operation(operation, schemas)
    # Only Python's `$` needs this lookahead, and the client generators for Go and Rust reject it.
    return dict(decode_json(encode_json(document).replace(rb"$(?!\\n)", b"$")))


def _generate_schemas(annotations: Iterable[Any]) -> tuple[tuple[dict[str, Any], ...], dict[str, Any]]:
    return msgspec.json.schema_components(annotations, ref_template=_REFERENCE_PREFIX + "{name}")


def _build_operation_id(handler: HTTPRouteHandler, method: str, _path: object) -> str:
    return get_serialized_name(handler.handler_name + ("_head" if method == "HEAD" else ""))


def _correct_operation(operation: dict[str, Any], schemas: dict[str, Any]) -> None:
    """Replace Litestar's error response with `Problem`, and make a body optional if all of its fields are."""
    operation["summary"] = operation.pop("description")
    operation["responses"].pop("400", None)
    problem = {"schema": {"$ref": _REFERENCE_PREFIX + Problem.__name__}}
    operation["responses"]["default"] = {"description": "An error", "content": {PROBLEM_JSON: problem}}
    match operation:
        case {"requestBody": {"content": {"application/json": {"schema": {"$ref": reference}}}}}:
            operation["requestBody"]["required"] = bool(schemas[reference.removeprefix(_REFERENCE_PREFIX)]["required"])
