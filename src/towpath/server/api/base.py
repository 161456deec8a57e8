"""What all API handlers share: parameter types, strict request decoding and response encoding."""

from functools import partial
from typing import Annotated, Any

import msgspec
from litestar import Response, route
from litestar.di import NamedDependency
from litestar.params import PathParameter, QueryParameter, SkipValidation
from litestar.types import Serializer

from towpath._util.text import MAX_NAME_CHARS
from towpath._util.values import encode_json
from towpath.app.app import App
from towpath.model.base import NO_CONTROL_CHARACTERS
from towpath.model.conversion import convert_record
from towpath.presentation.json_forms import to_wire
from towpath.server.requests import ServerRequest
from towpath.storage.listings import MAX_PAGE_SIZE

API_PATH = "/api/v1"
_MAX_ENVELOPE_BYTES = 65_536

get_or_head = partial(route, http_method=("GET", "HEAD"))
identifier_parameter = partial(QueryParameter, min_length=1, max_length=MAX_NAME_CHARS, pattern=NO_CONTROL_CHARACTERS)

# These are not `type` statements, because Litestar does not look for its markers inside those.
InjectedApp = NamedDependency[SkipValidation[App]]
PathSegment = Annotated[str, PathParameter(min_length=1)]
IdentifierFilter = Annotated[str | None, identifier_parameter()]
Limit = Annotated[int, QueryParameter(ge=1, le=MAX_PAGE_SIZE)]
Cursor = Annotated[str | None, QueryParameter(description="The nextCursor of the previous page.")]
Duration = Annotated[str | float, msgspec.Meta(description="Seconds, or an ISO 8601 duration such as PT30S.")]
Variables = dict[str, Any]


class ApiRequest(ServerRequest):
    """Decodes the `data` parameter of a handler.

    Litestar's decoder would round numbers, accept duplicate keys, and coerce a string such as "1" to an integer.
    """

    _content: bytes | None = None

    async def read_value_body(self) -> bytes:
        """Read a body that holds one user value, and a few fields around it."""
        if self._content is None:
            self._content = await self.read_body(self.limits.value_bytes + _MAX_ENVELOPE_BYTES)
        return self._content

    async def body(self) -> bytes:
        """Treat an empty body as an object with no fields."""
        return await self.read_value_body() or b"{}"

    async def json(self) -> Any:
        body_type = self.route_handler.parsed_fn_signature.parameters["data"].annotation
        document = await self.parse_document(
            await self.body(), keeps_literals=getattr(body_type, "keeps_literals", False)
        )
        try:
            return msgspec.convert(document, body_type)
        except msgspec.ValidationError:
            return convert_record(document, body_type, "body")  # This is slower, but has better error messages.


class ApiResponse[T](Response[T]):
    """Encodes structs with their public field names."""

    def render(self, content: Any, media_type: str, enc_hook: Serializer | None = None) -> bytes:
        return content if isinstance(content, bytes) else encode_json(to_wire(content))
