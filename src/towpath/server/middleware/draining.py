"""Discards the unread body of a rejected request.

Closing a socket with unread data resets the connection, and a client that is still sending never sees the response.
So the response is sent at once, but it is completed only after the rest of the body has been discarded.
"""

import asyncio
from contextlib import suppress
from math import inf
from typing import NamedTuple

from litestar.types import Message, Receive, ReceiveMessage, Scope, Send


class DrainLimit(NamedTuple):
    max_bytes: float
    timeout_s: float


ANONYMOUS_DRAIN_LIMIT = DrainLimit(64_000_000, 5)
AUTHENTICATED_DRAIN_LIMIT = DrainLimit(inf, 30)
_IDLE_TIMEOUT_S = 2


class DrainingChannel:
    """Wraps the ASGI `receive` and `send` of one request."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, shutdown_event: asyncio.Event) -> None:
        self._receive, self._send, self._shutdown_event = receive, send, shutdown_event
        self.limit = ANONYMOUS_DRAIN_LIMIT
        self._has_unread_body = any(
            name == b"transfer-encoding" or (name == b"content-length" and value != b"0")
            for name, value in scope["headers"]
        )

    async def receive(self) -> ReceiveMessage:
        message = await self._receive()
        self._has_unread_body = bool(message.get("more_body"))
        return message

    async def send(self, message: Message) -> None:
        if self._has_unread_body:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                # On a connection that stays open, the HTTP server would discard the body without any limit.
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                await self._send({**message, "more_body": True})
                await self._discard_body()
                message = {"type": "http.response.body", "body": b"", "more_body": False}
        await self._send(message)

    async def _discard_body(self) -> None:
        loop, byte_count = asyncio.get_running_loop(), 0
        deadline = loop.time() + self.limit.timeout_s
        with suppress(TimeoutError):
            while self._has_unread_body and byte_count < self.limit.max_bytes and loop.time() < deadline:
                if self._shutdown_event.is_set():
                    return
                async with asyncio.timeout(_IDLE_TIMEOUT_S):
                    message = await self.receive()
                if message["type"] == "http.request":
                    byte_count += len(message.get("body", b""))
