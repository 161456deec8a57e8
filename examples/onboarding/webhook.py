"""POST /signed/TOKEN resolves a WAIT with the JSON body. In production this is a route of your web framework."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import towpath as tp

MAX_BODY_BYTES = 10_000


@contextmanager
def serve_webhook(app: tp.App) -> Iterator[str]:
    """Listens on a free loopback port, and yields its URL."""

    class Webhook(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            self.send_response(self.resume())
            self.end_headers()

        def resume(self) -> HTTPStatus:
            try:
                size = int(self.headers.get("Content-Length", 0))
                if not 0 <= size <= MAX_BODY_BYTES:
                    return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
                app.sync.resume_from_external(self.path.removeprefix("/signed/"), json.loads(self.rfile.read(size)))
            except tp.StaleTrigger:  # Unknown, already answered, or timed out.
                return HTTPStatus.NOT_FOUND
            except ValueError, RecursionError:
                return HTTPStatus.BAD_REQUEST
            return HTTPStatus.NO_CONTENT

        def log_message(self, *_: object) -> None:
            """The path holds the token, which is a secret."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
