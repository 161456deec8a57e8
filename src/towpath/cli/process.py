"""Signal handling and logging for the commands that run jobs."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from json import dumps

from towpath._util.logs import log
from towpath._util.text import escape_unprintable
from towpath._util.time import format_instant
from towpath.app.app import App
from towpath.cli import owns_process
from towpath.services.jobs.isolation import EXIT_TIMEOUT_S

DUPLICATE_SIGNAL_INTERVAL_S = 0.2
"""A wrapper such as `timeout` signals both the process and its group. Signals within this interval count as one."""


def raise_gc_threshold() -> None:
    """Keep in-flight objects from triggering many collections per batch. The user's module may override this."""
    gc.set_threshold(20_000)


@contextmanager
def handle_stop_signals(app: App | None = None, is_interruption: bool = False) -> Iterator[asyncio.Future[int]]:
    """Yield a future for the first SIGINT or SIGTERM. A second signal exits at once, and leaves leases to expire.

    After the first signal, the process exits at the latest `EXIT_TIMEOUT_S` after the `shutdown_grace` of `app`.
    If the app has closed by then, the exit status is 0, or that of the signal with `is_interruption`.
    """
    enforces_deadline = owns_process.get()
    loop = asyncio.get_running_loop()
    first_signal: asyncio.Future[int] = loop.create_future()
    first_signal_s: float | None = None

    # `loop.add_signal_handler` is not used, because the second signal must work while a handler blocks the loop.
    def handle_signal(number: int, _frame: object) -> None:
        nonlocal first_signal_s
        if first_signal_s is None:
            first_signal_s = loop.time()
            loop.call_soon_threadsafe(first_signal.set_result, number)
            if app and enforces_deadline:
                timeout_s = app.settings.shutdown_grace_s + EXIT_TIMEOUT_S
                timer = threading.Timer(timeout_s, _force_exit, [app, 128 + number if is_interruption else 0])
                timer.daemon = True
                timer.start()
        elif loop.time() - first_signal_s > DUPLICATE_SIGNAL_INTERVAL_S:
            os._exit(128 + number)

    previous_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield first_signal
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _force_exit(app: App, exit_status: int) -> None:
    if app.opened:
        log.error("exiting before the app has closed: shutdown_grace has expired; its job leases will expire")
    else:
        log.warning("exiting with threads still running: shutdown_grace has expired")
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1 if app.opened else exit_status)


def configure_logging(level: int, json: bool = False) -> None:
    """Send log records to stderr, unless the user's module has configured logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(json))
    logging.basicConfig(level=level, handlers=[handler])


class _Formatter(logging.Formatter):
    def __init__(self, json: bool) -> None:
        super().__init__()
        self._json = json

    def format(self, record: logging.LogRecord) -> str:
        time, message = format_instant(int(record.created * 1000)), super().format(record)
        if self._json:
            return dumps({"time": time, "level": record.levelname, "logger": record.name, "message": message})
        # Continuation lines are indented, so that users' text cannot forge a log record.
        return f"{time} {record.levelname} " + "\n    ".join(map(escape_unprintable, message.split("\n")))
