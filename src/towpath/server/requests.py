"""The request class of all routes: body size limits, the mount prefix, and IDs in URL paths."""

import asyncio
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import quote, unquote

from litestar import Request
from litestar.datastructures import State
from litestar.exceptions import ClientException, HTTPException
from litestar.types import Scope

from towpath._util.errors import InvalidValue
from towpath._util.json_documents import DocumentKind
from towpath._util.limits import Limits
from towpath.app.app import App
from towpath.formats.documents import parse_document
from towpath.server.access import Caller

_MAX_INLINE_PARSE_BYTES = 16_384
# Clients remove the segments `.` and `..` from a path, even when they are percent-encoded.
_SEGMENTS_BY_DOT_ID = {".": "@.", "..": "@.."}
_DOT_IDS_BY_SEGMENT = {segment: id for id, segment in _SEGMENTS_BY_DOT_ID.items()}


class ServerRequest(Request[Any, Caller, State]):
    @property
    def towpath_app(self) -> App:
        return cast(App, self.app.state["app"])

    @property
    def shutdown_event(self) -> asyncio.Event:
        """The event that is set when the server begins to shut down."""
        return cast(asyncio.Event, self.app.state["shutdown_event"])

    @property
    def limits(self) -> Limits:
        return self.towpath_app.settings.execution_config.limits

    @property
    def mount_prefix(self) -> str:
        """The start of every link: the path where the server is mounted, such as "/workflows", or ""."""
        return quote(self.scope.get("root_path", "").rstrip("/"))

    @property
    def path_params(self) -> dict[str, Any]:
        """The decoded path parameters. An ID can contain a slash, so the router matches the path while encoded."""
        encoded: Mapping[str, str] = self.scope["path_params"]
        return {name: _decode_path_segment(segment) for name, segment in encoded.items()}

    async def read_body(self, max_bytes: int) -> bytes:
        """Read the body, and reject it as soon as its declared or received length exceeds `max_bytes`."""
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise HTTPException("Content-Encoding is not supported; send the body uncompressed", status_code=415)
        content_length = self.headers.get("content-length", "")
        declared_bytes = int(content_length) if content_length.isdecimal() and len(content_length) < 30 else 0
        body = bytearray()
        while max(declared_bytes, len(body)) <= max_bytes:
            message = await self.receive()
            if message["type"] != "http.request":
                raise ClientException("the client disconnected before it had sent the whole body")
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= max_bytes:
                return bytes(body)
        raise HTTPException(f"the body is over the limit of {max_bytes:,} bytes", status_code=413)

    async def parse_document(
        self, content: bytes, *, yaml: bool = False, kind: DocumentKind = "other", keeps_literals: bool = False
    ) -> Any:
        """Parse `content` to a JSON value. A slow parse runs in a thread, so that it does not block other requests."""
        if yaml or len(content) > _MAX_INLINE_PARSE_BYTES:
            return await asyncio.to_thread(
                parse_document, content, yaml=yaml, limits=self.limits, kind=kind, keeps_literals=keeps_literals
            )
        return parse_document(content, yaml=False, limits=self.limits, kind=kind, keeps_literals=keeps_literals)


def get_route_path(scope: Scope) -> str:
    """Return the percent-encoded path below the mount prefix. Empty segments are dropped, as the router drops them."""
    path, root_path = scope["path"], scope.get("root_path", "").rstrip("/")
    encoded_path = quote((scope.get("raw_path") or b"").partition(b"?")[0], safe="/%@")
    if unquote(encoded_path) != path:  # The host application has rewritten the path.
        encoded_path = quote(path)
    prefix_depth = root_path.count("/") if f"{path}/".startswith(f"{root_path}/") else 0
    return "/" + "/".join(filter(None, encoded_path.split("/")[prefix_depth + 1 :]))


def encode_path_segment(id: str) -> str:
    return _SEGMENTS_BY_DOT_ID.get(id) or quote(id, safe="")


def _decode_path_segment(segment: str) -> str:
    try:
        return _DOT_IDS_BY_SEGMENT.get(segment) or unquote(segment, errors="strict")
    except UnicodeDecodeError:
        raise InvalidValue("the path is not percent-encoded UTF-8") from None
