"""Routes that deploy and read definitions."""

import asyncio
from typing import Any

from litestar import Controller, post
from litestar.openapi import ResponseSpec
from litestar.openapi.spec import OpenAPIMediaType, OpenAPIType, Operation, Reference, RequestBody, Schema
from msgspec import Struct
from msgspec.structs import asdict

from towpath._util.json_documents import InvalidDocument, format_json_value
from towpath.app.app import App
from towpath.formats.bpmn.importer import import_bpmn
from towpath.formats.drafts import Drafts
from towpath.formats.loading import ValidationResults, read_drafts, validate_drafts
from towpath.formats.schema import definition_schema
from towpath.formats.writing import definition_to_dict
from towpath.model.base import Identifier
from towpath.model.diagnostics import ValidationError
from towpath.presentation.operations import check_deployable
from towpath.server.api.base import (
    API_PATH,
    ApiRequest,
    ApiResponse,
    IdentifierFilter,
    InjectedApp,
    PathSegment,
    get_or_head,
)
from towpath.storage.definitions import Deployment
from towpath.storage.listings import Page


class Definition(Struct):
    """A workflow definition. /api/v1/definition-schema.json describes the nodes and edges."""

    id: Identifier
    nodes: dict[str, dict[str, Any]]
    edges: list[dict[str, Any]]


class Deployed(Deployment, frozen=True, kw_only=True):
    """The deployed version. `others` has the remaining processes of a BPMN file."""

    warnings: list[ValidationError]
    others: list[Deployment]


class _DeployOperation(Operation):
    def to_schema(self) -> dict[str, Any]:
        definition = OpenAPIMediaType(Reference(f"#/components/schemas/{Definition.__name__}"))
        xml = OpenAPIMediaType(Schema(type=OpenAPIType.STRING))
        content = {"application/json": definition, "application/yaml": definition, "application/xml": xml}
        self.request_body = RequestBody(content, required=True)
        return super().to_schema()


class DefinitionController(Controller):
    path = API_PATH
    tags = ("definitions",)

    @post(
        "/definitions",
        operation_id="deploy",
        operation_class=_DeployOperation,
        responses={200: ResponseSpec(Deployed, False, "This content was already stored.")},
    )
    async def deploy_definition(self, app: InjectedApp, request: ApiRequest) -> ApiResponse[Deployed]:
        """Validate a definition and make it the current version."""
        results = await asyncio.to_thread(_validate_drafts, app, await _read_drafts(request))
        deployments = [await app.deploy(definition, activate=True, pin=False) for definition in results.definitions]
        deployed = Deployed(**asdict(deployments[0]), warnings=results.warnings, others=deployments[1:])
        return ApiResponse(deployed, status_code=201 if any(item.created for item in deployments) else 200)

    @get_or_head("/definitions")
    async def list_definitions(self, app: InjectedApp) -> Page[Deployment]:
        """List every stored version, on one page."""
        return Page(await app.deployments())

    @get_or_head("/definitions/{id:str}")
    async def get_definition(
        self, app: InjectedApp, id: PathSegment, version: IdentifierFilter = None
    ) -> dict[str, Any]:
        """Return a definition in deployable form. The default is its current version."""
        return definition_to_dict(await app.definition(id, version))

    @get_or_head("/definition-schema.json")
    async def get_definition_schema(self) -> dict[str, Any]:
        """Return the JSON Schema of a definition."""
        return definition_schema()


async def _read_drafts(request: ApiRequest) -> Drafts:
    media_type, limits = request.content_type[0].lower(), request.limits
    content = await request.read_body(limits.definition_bytes)
    if media_type.endswith("xml"):
        return await asyncio.to_thread(import_bpmn, content, limits=limits)
    document = await request.parse_document(content, yaml=media_type.endswith("yaml"), kind="definition")
    if not isinstance(document, dict):  # `read_drafts` would treat a string as a path on the server.
        raise InvalidDocument(f"the body must be the definition itself, an object; got {format_json_value(document)}")
    return await asyncio.to_thread(read_drafts, document, limits)


def _validate_drafts(app: App, drafts: Drafts) -> ValidationResults:
    config = app.settings.execution_config
    results = validate_drafts(
        drafts, node_types=app.node_handlers, limits=config.limits, has_custom_evaluator=config.has_custom_evaluator
    )
    results.warnings.extend(check_deployable(app, results))
    return results
