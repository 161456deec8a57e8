"""The API and the console as one ASGI application."""

# Annotations stay strings, so that `help(towpath)` triggers no lazy import and works without the `server` extra.
from __future__ import annotations

import asyncio
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlencode

lazy from litestar import Litestar
lazy from litestar.datastructures import State

from towpath._util.errors import TowpathError
from towpath.app.app import App
lazy from towpath.server.api import create_api_router
lazy from towpath.server.console import create_console_routers, create_template_config
lazy from towpath.server.middleware.login import LOGIN_PATH, AccessToken
lazy from towpath.server.middleware.security import Authenticate, SecurityMiddleware
lazy from towpath.server.problems import build_problem_response

_REQUIRED_LIBRARIES = ("litestar", "jinja2", "prometheus_client", "uvicorn")


def require_server_extra() -> None:
    if missing := [name for name in _REQUIRED_LIBRARIES if not find_spec(name)]:
        raise TowpathError(f"the server needs {missing[0]}: install Towpath with its `server` extra")


class Server:
    """The ASGI application that `create_server` returns. Unless it is mounted, it opens and closes its `App`."""

    def __init__(self, app: App, token: AccessToken | None, authenticate: Authenticate | None) -> None:
        self.app, self.token = app, token
        self.routes = Litestar(
            [create_api_router(), *create_console_routers()],
            state=State({"app": app, "shutdown_event": asyncio.Event()}),
            template_config=create_template_config(),
            exception_handlers={Exception: build_problem_response},
            openapi_config=None,  # The API serves the document itself, without Litestar's documentation pages.
            logging_config=None,
            debug=False,
        )
        self._middleware = SecurityMiddleware(app, self.routes, token, authenticate)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # The parameters are `Any` because each host framework has its own, incompatible ASGI types.
        if scope["type"] == "http":
            await self._middleware(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._handle_lifespan(receive, send)
        else:
            await send({"type": "websocket.close"})

    def login_link(self, base_url: str = "") -> str:
        """Return a URL that signs a browser in to the console as an admin.

        Args:
            base_url: The URL of the server, including any mount prefix.

        Raises:
            TowpathError: The server has no access token.
        """
        if self.token is None:
            raise TowpathError("this server has no token: its authenticate hook decides who is signed in")
        return f"{base_url.rstrip('/')}{LOGIN_PATH}?{urlencode({'token': self.token.text})}"

    def drain(self) -> None:
        """Complete the pending long polls and reject new ones. Call this when shutdown begins."""
        self.routes.state["shutdown_event"].set()

    @asynccontextmanager
    async def lifespan(self, _host: object = None) -> AsyncIterator[None]:
        """Keep the app open for the duration of the context, as in `FastAPI(lifespan=server.lifespan)`.

        An app that is already open on the running event loop stays open afterwards.
        """
        self.routes.state["shutdown_event"] = asyncio.Event()
        is_open = self.app.opened and self.app.opened.loop is asyncio.get_running_loop()
        async with nullcontext() if is_open else self.app:
            try:
                yield
            finally:
                self.drain()

    async def _handle_lifespan(self, receive: Any, send: Any) -> None:
        """Litestar's own handler would report a wrong database URL as a long traceback of an exception group."""
        phase = "startup"
        await receive()
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                phase = "shutdown"
                await receive()
        except Exception as error:
            message = str(error) if isinstance(error, TowpathError) else traceback.format_exc()
            await send({"type": f"lifespan.{phase}.failed", "message": message})
        else:
            await send({"type": "lifespan.shutdown.complete"})


def create_server(app: App, *, token: str | None = None, authenticate: Authenticate | None = None) -> Server:
    """Create the ASGI application that serves the HTTP API and the console.

    Args:
        app: The app to serve.
        token: The access token. The default is $TOWPATH_TOKEN or, without `authenticate`, a generated token.
        authenticate: A plain or async function that takes the request and returns an `Identity`, a user name, or
            None to reject the request.

    Raises:
        InvalidValue: The token has fewer than 16 characters, or a character that is not printable ASCII.
        TowpathError: The `server` extra is not installed.
    """
    require_server_extra()
    return Server(app, AccessToken.resolve(token, is_required=authenticate is None), authenticate)
