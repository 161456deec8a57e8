"""The dependency of every console page: the request's query and form, link building, and template rendering."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from litestar import Request, Response, route
from litestar.di import NamedDependency
from litestar.exceptions import HTTPException
from litestar.params import SkipValidation
from litestar.response import Redirect, Template

from towpath._util.errors import InvalidValue, TowpathError
from towpath._util.text import sanitize_text
from towpath.nodes.activities.user_task import VariablesChanged
from towpath.server.problems import build_problem, build_problem_response
from towpath.server.requests import ServerRequest, encode_path_segment

_MAX_ERROR_CHARS = 2000
_MAX_FIELD_COUNT = 20
_MAX_INTEGER_DIGITS = 17
_FLASH_PARAMETERS = ("done", "count")
_STATE_KEY = "towpath.console_context"

page_with_form = partial(route, http_method=("GET", "POST"))
"""A form posts to its own page, so that the page can show an error together with the submitted text."""


class FlashMessage(NamedTuple):
    """The result of a form. The URL carries only a key and a count, so that a link cannot inject text into a page."""

    key: str
    item_count: int | None = None


class RequestContext:
    def __init__(self, request: ServerRequest) -> None:
        self._request, self.app, self.caller = request, request.towpath_app, request.auth
        self.id: str = request.path_params.get("id", "")
        self.query: dict[str, str] = {name: value for name, value in request.query_params.items() if value}
        self.cursor = self.query.get("cursor")
        self.form: dict[str, str] = {}
        self.error: Exception | None = None
        request.state[_STATE_KEY] = self

    async def submit_form(self, action: Callable[[RequestContext], Awaitable[FlashMessage]]) -> Redirect | None:
        """For a POST, run `action` and return a redirect. If it fails, keep the error for `render` and return None."""
        if self._request.method != "POST":
            return None
        try:
            await self._read_form()
            flash = await action(self)
        except (TowpathError, HTTPException) as error:
            self.error = error
            return None
        return Redirect(self.build_page_url(cursor=None, done=flash.key, count=flash.item_count), status_code=303)

    async def _read_form(self) -> None:
        body = await self._request.read_body(self._request.limits.value_bytes)
        try:
            self.form = dict(parse_qsl(body.decode(), errors="strict", max_num_fields=_MAX_FIELD_COUNT))
        except ValueError:
            raise InvalidValue("the body is not one of the console's forms") from None

    async def parse_json_field(self) -> Any:
        """Return the form's text field as JSON, or None if it is blank."""
        text = self.form.get("text", "").strip()
        return await self._request.parse_document(text.encode()) if text else None

    def get_query_values(self, name: str) -> list[str]:
        """Return all non-empty values of a query parameter that may be repeated."""
        return [value for value in self._request.query_params.getall(name, []) if value]

    def get_integer_field(self, name: str) -> int | None:
        text = self.form.get(name)
        if text is not None and not (text.isdecimal() and len(text) <= _MAX_INTEGER_DIGITS):
            raise InvalidValue(f"the form field {name} must be a non-negative integer")
        return None if text is None else int(text)

    def build_url(self, *segments: str, **query: object) -> str:
        return self._join_url(f"/{'/'.join(map(encode_path_segment, segments))}", query)

    def build_page_url(self, **changes: object) -> str:
        """Return the URL of this page with `changes` applied to its query. The value None removes a parameter."""
        query = {name: self.get_query_values(name) for name in self.query if name not in _FLASH_PARAMETERS}
        return self._join_url(self._request.scope["path"], query | changes)

    def _join_url(self, path: str, query: dict[str, object]) -> str:
        query_string = urlencode({name: value for name, value in query.items() if value is not None}, doseq=True)
        return self._request.mount_prefix + path + (query_string and f"?{query_string}")

    def render(self, template_name: str, **variables: object) -> Template:
        problem = build_problem(self.error)[0] if self.error else None
        variables |= {
            "context": self,
            "url": self.build_url,
            "page_url": self.build_page_url,
            "now_ms": self.app.session().database.now_ms(),
            "error_message": problem and sanitize_text(problem.detail, _MAX_ERROR_CHARS),
            "rendered_forms": [],
            "changed_variables": self.error.names if isinstance(self.error, VariablesChanged) else (),
        }
        status_code = problem.status if problem else 200
        return Template(template_name, context=variables, status_code=status_code, media_type="text/html")


InjectedContext = NamedDependency[SkipValidation[RequestContext]]


def render_error_page(request: Request[Any, Any, Any], error: Exception) -> Response[bytes]:
    context: RequestContext | None = request.state.get(_STATE_KEY)
    if context is None:  # The path could not be decoded.
        return build_problem_response(request, error)
    context.error = error
    return context.render("error.html")
