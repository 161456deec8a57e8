"""Runs a `Server` under uvicorn."""

import asyncio
import contextlib
import logging
import re
import socket

import uvicorn

from towpath._util.errors import InvalidValue
from towpath._util.logs import log
from towpath.server.asgi import Server

_BACKLOG = 2048
_TOKEN_SEGMENT = re.compile(r"/(waits|webhooks|jobs)/(?!lease$)[^/]+")


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """Leave signals to the caller, because uvicorn would re-raise them before running jobs have finished."""
        return contextlib.nullcontext()


def _redact_access_record(record: logging.LogRecord) -> bool:
    """Drop the query and the tokens of waits and job leases from a request's target, because they are credentials."""
    if isinstance(record.args, tuple):
        client, method, target, *rest = record.args
        record.args = (client, method, _TOKEN_SEGMENT.sub(r"/\1/{token}", str(target).partition("?")[0]), *rest)
    return True


def build_uvicorn_config(server: Server, access_log: bool) -> uvicorn.Config:
    logging.getLogger("uvicorn.access").addFilter(_redact_access_record)
    return uvicorn.Config(
        server,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=access_log,
        server_header=False,
        backlog=_BACKLOG,
        # uvicorn passes this to `asyncio.timeout`, which accepts a float. Long polls need 0.1 s to send a response.
        timeout_graceful_shutdown=max(0.1, server.app.settings.shutdown_grace_s),  # type: ignore[arg-type]
    )


def open_listener(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise InvalidValue(f"the port must be from 0 to 65535, not {port}")
    if not host:  # An unset shell variable gives an empty host, which a socket would treat as all addresses.
        raise InvalidValue("the host is empty; 0.0.0.0 listens on every address")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise InvalidValue(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve_until(
    stop: asyncio.Future[int], server: Server, config: uvicorn.Config, listener: socket.socket
) -> None:
    """Serve until `stop` is done. Then claim no more jobs, complete the long polls, and let other requests finish."""
    http_server = _Uvicorn(config)

    def begin_shutdown(_stop: object) -> None:
        server.app.session().begin_shutdown()
        grace_s = server.app.settings.shutdown_grace_s
        log.info("stopping: requests and running jobs get %g s; a second signal exits now", grace_s)
        server.drain()
        http_server.should_exit = True

    stop.add_done_callback(begin_shutdown)
    try:
        await http_server.serve([listener])
    finally:
        stop.remove_done_callback(begin_shutdown)
