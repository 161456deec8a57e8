"""Authentication, authorization, cross-site request protection and security headers.

This wraps the whole Litestar application, so it also covers requests that match no route.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from litestar import Litestar, Request, Response
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException, ServiceUnavailableException
from litestar.types import Message, Receive, Scope, Send
from litestar.utils import ensure_async_callable

from towpath._util.errors import InvalidValue
from towpath._util.logs import server_log
from towpath.app.app import App
from towpath.server.access import TOKEN_HOLDER, Caller, Identity, Permission, get_required_permission
from towpath.server.middleware import login
from towpath.server.middleware.draining import AUTHENTICATED_DRAIN_LIMIT, DrainingChannel
from towpath.server.requests import ServerRequest, get_route_path

type Authenticate = Callable[[Request[Any, Any, Any]], Awaitable[Identity | str | None] | Identity | str | None]

_SECURITY_HEADERS = {
    b"content-security-policy": (
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    b"x-content-type-options": b"nosniff",
    b"x-frame-options": b"DENY",
    b"referrer-policy": b"same-origin",
    b"cross-origin-opener-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    b"cache-control": b"no-store",
}
"""A response that sets one of these headers keeps its own value."""


class SecurityMiddleware:
    def __init__(self, app: App, routes: Litestar, token: login.AccessToken | None, hook: Authenticate | None) -> None:
        self._app, self._routes, self._token = app, routes, token
        self._hook: Callable[..., Awaitable[object]] | None = ensure_async_callable(hook) if hook else None
        self._sessions = login.LoginSessions(app, token) if token else None

    async def __call__(self, host_scope: Scope, receive: Receive, send: Send) -> None:
        path, query = get_route_path(host_scope), host_scope["query_string"]
        if path == login.LOGIN_PATH:
            host_scope["query_string"] = b""  # The access log is written from this scope, and must not have the token.

        # The scope is copied, because Litestar writes to keys that the host application also uses.
        state = dict(host_scope.get("state", {}))
        scope = cast(Scope, {**host_scope, "state": state, "path": path, "litestar_app": self._routes})
        channel = DrainingChannel(scope, receive, send, self._routes.state["shutdown_event"])
        request = ServerRequest(scope, channel.receive)

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", ()))
                names = {name.lower() for name, _ in headers}
                message["headers"] = headers + [item for item in _SECURITY_HEADERS.items() if item[0] not in names]
            await channel.send(message)

        response: Response[Any] | None = None
        try:
            self._check_app_is_open()
            if path == login.LOGIN_PATH:
                response = await self._log_in(request, query)
            elif path == login.LOGOUT_PATH and self._sessions:
                _reject_cross_site_change(request)
                response = await login.log_out(request, self._sessions)
            elif (permission := get_required_permission(request.method, path)) is Permission.PUBLIC:
                pass
            elif caller := await self._authenticate(request):
                scope["auth"], channel.limit = caller, AUTHENTICATED_DRAIN_LIMIT
                if not caller.has_permission(permission):
                    raise PermissionDeniedException(
                        f"this needs the role admin; {caller.actor!r} may only see and act on their own user tasks"
                    )
            else:
                response = login.require_login(request, self._token is not None)
        except Exception as error:
            response = login.build_error_response(request, error)
        scope["path"] = host_scope.get("root_path", "") + path  # The router removes the prefix again.
        handler = self._routes if response is None else response.to_asgi_response(None, request)
        # The trace is continued here, because a route middleware would make Litestar add a second exception wrapper.
        headers = request.headers
        with self._app.settings.tracing.continuing(headers.get("traceparent"), headers.get("tracestate")):
            await handler(scope, channel.receive, send_with_security_headers)

    async def _log_in(self, request: ServerRequest, query: bytes) -> Response[str]:
        if await self._call_hook(request):
            # A token session would be hidden by the host's session, and take effect when that ends.
            return login.build_redirect(request, "/")
        return await login.log_in(request, self._sessions, query)

    async def _authenticate(self, request: ServerRequest) -> Caller | None:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if self._token and scheme.lower() == "bearer" and self._token.matches(credentials.strip()):
            return TOKEN_HOLDER
        if identity := await self._call_hook(request):
            caller = Caller(identity.name, identity.groups, identity.roles)
            if self._sessions:
                # Otherwise the browser would become an admin when the host's session ends.
                await self._sessions.delete_session(request)
        elif self._sessions and await self._sessions.has_session(request):
            caller = TOKEN_HOLDER
        else:
            return None
        _reject_cross_site_change(request)
        return caller

    async def _call_hook(self, request: ServerRequest) -> Identity | None:
        try:
            result = await self._hook(request) if self._hook else None
            if isinstance(result, str):
                return Identity(result) if result else None
        except InvalidValue as error:
            server_log.error("the authenticate hook produced an invalid Identity: %s", str(error))
            raise NotAuthorizedException("the identity is invalid; the server's log has the cause") from None
        if result is None or isinstance(result, Identity):
            return result
        raise TypeError(f"authenticate must return an Identity, a name or None, not {type(result).__name__}")

    def _check_app_is_open(self) -> None:
        if self._app.opened is None or self._app.opened.loop is not asyncio.get_running_loop():
            raise ServiceUnavailableException(
                "the app is not open. A mounted server gets no lifespan events: "
                "give the host application `lifespan=server.lifespan`, or open the app in its own lifespan"
            )


def _reject_cross_site_change(request: ServerRequest) -> None:
    """Prevent request forgery: a browser attaches its cookies regardless of which site's page made the request."""
    if request.method not in ("GET", "HEAD") and _is_cross_site(request):
        raise PermissionDeniedException(f"a {request.method} request from a page of another origin is not allowed")


def _is_cross_site(request: ServerRequest) -> bool:
    """Check whether a browser sent `request` for a page of another origin. Other clients send neither header."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "?").lower()
