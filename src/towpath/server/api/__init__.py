"""The HTTP API. Operation IDs, tags and the names of the body structs appear in openapi.json, so they are public."""

from functools import cache
from typing import Any

from litestar import Controller, Request, Response, Router
from litestar.di import Provide
from litestar.exceptions import ServiceUnavailableException, ValidationException
from litestar.params import QueryParameter
from litestar.typing import FieldDefinition
from msgspec import Struct

from towpath._util.errors import InvalidValue
from towpath._util.json_documents import format_json_value
from towpath.app.app import App
from towpath.server import metrics
from towpath.server.api.base import API_PATH, ApiRequest, ApiResponse, InjectedApp, get_or_head
from towpath.server.api.definitions import DefinitionController
from towpath.server.api.instances import InstanceController, read_inbox
from towpath.server.api.jobs import JobController
from towpath.server.api.messages import MessageController, WaitController
from towpath.server.api.openapi import generate_openapi_document
from towpath.server.api.outbox import OutboxController
from towpath.server.api.search import SearchController
from towpath.server.problems import build_problem_response


class Health(Struct):
    status: str


class ServiceController(Controller):
    @get_or_head("/healthz", tags=["service"], security=[{}])
    async def get_health(self, request: ApiRequest) -> Health:
        """Return 200 while the app is open and the server is not stopping. This does not query the database."""
        if request.shutdown_event.is_set():
            raise ServiceUnavailableException("the server is stopping")
        return Health("ok")

    @get_or_head("/metrics", tags=["service"], media_type="text/plain")
    async def get_metrics(self, app: InjectedApp) -> ApiResponse[bytes]:
        """Return the Prometheus metrics."""
        return ApiResponse(await metrics.render(app), headers={"content-type": metrics.CONTENT_TYPE})

    @get_or_head(f"{API_PATH}/openapi.json", tags=["api"])
    async def get_openapi(self, request: ApiRequest) -> dict[str, Any]:
        """Return this document."""
        return _get_openapi_document() | {"servers": [{"url": request.mount_prefix or "/"}]}


def create_api_router() -> Router:
    return Router(
        "/",
        route_handlers=[
            DefinitionController,
            InstanceController,
            SearchController,
            read_inbox,
            MessageController,
            WaitController,
            OutboxController,
            JobController,
            ServiceController,
        ],
        dependencies={"app": Provide(_provide_app, sync_to_thread=False)},
        before_request=_prepare_request,
        exception_handlers={ValidationException: _build_query_error_response},
        request_class=ApiRequest,
        response_class=ApiResponse,
    )


@cache
def _get_openapi_document() -> dict[str, Any]:
    return generate_openapi_document(create_api_router())


def _provide_app(request: ApiRequest) -> App:
    return request.towpath_app


async def _prepare_request(request: Request[Any, Any, Any]) -> Response[None] | None:
    if request.method == "OPTIONS":  # Litestar's own response lists only the methods of a path's first handler.
        route = next(route for route in request.app.routes if route.path_format == request.scope["path_template"])
        return Response(None, status_code=204, headers={"allow": ", ".join(sorted(route.methods))})
    _check_query_names(request)
    return None


def _check_query_names(request: Request[Any, Any, Any]) -> None:
    """Reject unknown and repeated query parameters. Litestar ignores them, so a result would wrongly look filtered."""
    if not (request.scope["query_string"] and (fields := _get_query_fields(request))):
        return
    for name, values in request.query_params.dict().items():
        if name not in fields:
            raise InvalidValue(f"there is no query parameter {format_json_value(name)}; there are {', '.join(fields)}")
        if len(values) > 1 and not fields[name].is_non_string_sequence:
            raise InvalidValue(f"the query parameter {name} is given more than once")


def _build_query_error_response(request: Request[Any, Any, Any], error: ValidationException) -> Response[bytes]:
    """Report invalid query parameters as `InvalidValue`, under their names in the URL instead of those in Python."""
    messages = {item["key"]: item["message"] for item in error.extra or () if isinstance(item, dict)}
    fields = _get_query_fields(request)
    reasons = [f"{name}: {messages[field.name]}" for name, field in fields.items() if field.name in messages]
    return build_problem_response(request, InvalidValue(f"in the query: {'; '.join(reasons)}"))


def _get_query_fields(request: Request[Any, Any, Any]) -> dict[str, FieldDefinition]:
    handler = request.route_handler
    signature, providers = handler.parsed_fn_signature, handler.resolve_dependencies()
    dependency_signatures = [providers[name].parsed_fn_signature for name in signature.parameters if name in providers]
    return {
        field.kwarg_definition.name or field.name: field
        for parsed_signature in (*dependency_signatures, signature)
        for field in parsed_signature.parameters.values()
        if isinstance(field.kwarg_definition, QueryParameter)
    }
