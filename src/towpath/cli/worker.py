"""Commands that run jobs and timers until the process is stopped."""

import asyncio
import ipaddress
import logging
import socket

from towpath._util.errors import InvalidValue
from towpath._util.logs import log
from towpath.cli.apps import load_app, open_app
from towpath.cli.options import Db, Json
from towpath.cli.process import configure_logging, handle_stop_signals, raise_gc_threshold
from towpath.server.asgi import Server, create_server, require_server_extra
lazy from towpath.server.runner import build_uvicorn_config, open_listener, serve_until


async def run_worker(app: str, *, concurrency: int | None = None, db: Db = None, json: Json = False) -> None:
    """Run an app's handlers and timers until SIGTERM or Ctrl-C.

    Args:
        app: module:app or file.py:app.
        concurrency: The maximum number of concurrent jobs. Default: the app's setting.
    """
    raise_gc_threshold()
    loaded_app = load_app(app, db)
    settings = loaded_app.settings
    if concurrency is not None:
        if concurrency < 1:
            raise InvalidValue(f"--concurrency must be at least 1, not {concurrency}")
        settings.concurrency = concurrency
    configure_logging(logging.INFO, json)
    with handle_stop_signals(loaded_app) as stop_signal:
        async with open_app(loaded_app, work=True, create=True):
            task_types = ", ".join(sorted(settings.tasks)) or "none"
            log.info("worker started with concurrency=%d; task types: %s", settings.concurrency, task_types)
            await stop_signal
            log.info("stopping: running jobs get %g s; a second signal exits now", settings.shutdown_grace_s)
        log.info("stopped")


def run_server(
    app: str | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    access_log: bool = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Serve the HTTP API and the console, and run handlers and timers, until SIGTERM or Ctrl-C.

    Args:
        app: module:app or file.py:app, for your handlers.
        host: The address to listen on. Default: 127.0.0.1.
        port: Default: 8000. 0 selects a free port.
        access_log: Log every request.
    """
    require_server_extra()
    raise_gc_threshold()
    server = create_server(load_app(app, db))
    configure_logging(logging.INFO, json)
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    config = build_uvicorn_config(server, access_log)

    async def serve_on(listener: socket.socket) -> None:
        with handle_stop_signals(server.app) as stop_signal:
            async with open_app(server.app, work=True, create=True):
                _log_address(server, listener)
                await serve_until(stop_signal, server, config, listener)
            log.info("stopped")

    with open_listener(host, port) as listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(serve_on(listener))


def _log_address(server: Server, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("serving %s; task types: %s", url, ", ".join(sorted(server.app.settings.tasks)) or "none")
    if not ipaddress.ip_address(host).is_loopback:
        log.warning("other machines can connect, and the token is sent unencrypted: use a TLS proxy")
    if server.token and server.token.is_generated:
        # The link contains the token, so it is not written to the log, which may be stored.
        print(f"Sign in at {server.login_link(url)}", flush=True)
