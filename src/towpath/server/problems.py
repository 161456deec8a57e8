"""Converts exceptions to application/problem+json responses."""

from http import HTTPStatus

import msgspec
from litestar import Response
from litestar.exceptions import HTTPException

from towpath._util.errors import NotFound, StoreError, TowpathError
from towpath._util.logs import server_log
from towpath._util.text import sanitize_text
from towpath.core.faults import Refused
from towpath.core.plan import MissingCapability
from towpath.inputs.errors import InputFieldError, InvalidInput
from towpath.model.diagnostics import InvalidDefinition, ValidationError
from towpath.presentation.json_forms import to_wire
from towpath.services.outbox.signing import InvalidSignature
from towpath.storage.instances import Pruned

PROBLEM_JSON = "application/problem+json"

_MAX_FIELD_COUNT = 1000
_STATUS_CODES: dict[type[Exception], int] = {
    InvalidSignature: 401,
    Pruned: 410,
    NotFound: 404,
    Refused: 409,
    InvalidDefinition: 422,
    InvalidInput: 422,
    MissingCapability: 503,
    StoreError: 503,
    TowpathError: 400,
}


class Problem(msgspec.Struct, kw_only=True):
    title: str
    status: int
    code: str
    """The machine-readable error type: the name of the exception class, or the HTTP status phrase."""
    detail: str
    errors: list[ValidationError] = []
    """All validation errors, if `code` is InvalidDefinition."""
    fields: list[InputFieldError] = []
    """The invalid start variables, if `code` is InvalidInput."""


def _get_status_code(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((status for cls, status in _STATUS_CODES.items() if isinstance(error, cls)), 500)


def build_problem_response(_request: object, error: Exception) -> Response[bytes]:
    problem, headers = build_problem(error)
    body = msgspec.json.encode(to_wire(problem))
    return Response(body, status_code=problem.status, media_type=PROBLEM_JSON, headers=headers)


def build_problem(error: Exception) -> tuple[Problem, dict[str, str]]:
    """Return the problem and the response headers. A cause that the client must not see is logged."""
    status = HTTPStatus(_get_status_code(error))
    code, detail, headers = status.phrase.replace(" ", ""), str(error), {}
    if isinstance(error, HTTPException):
        detail, headers = error.detail, dict(error.headers or {})
    elif isinstance(error, StoreError):
        server_log.warning("a request failed: %s", error)
        code, detail, headers = "StoreError", "the database is not available", {"retry-after": "1"}
    elif isinstance(error, TowpathError):
        code = type(error).__name__
    if status == 500:
        server_log.error("a request failed", exc_info=error)
        detail = "the server's log has the cause"
    errors = list(error.errors) if isinstance(error, InvalidDefinition) else []
    problem = Problem(title=status.phrase, status=status.value, code=code, detail=sanitize_text(detail), errors=errors)
    if isinstance(error, InvalidInput):
        problem.fields = error.fields[:_MAX_FIELD_COUNT]
    return problem, headers
