"""Posts events to a URL. It is imported only once one is configured, because httpx is slow to load.

A URL may hold credentials. So requests go straight to httpx's transport, since its client logs each URL, and no text
of an exception or of a response is passed on. The transport also follows no redirects and keeps no cookies.
"""

import asyncio
import base64
import contextlib
import os
import re
import socket
import ssl
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from math import ceil
from urllib.request import getproxies, proxy_bypass

import httpx

from towpath._util.errors import InvalidValue
from towpath._util.time import format_instant
from towpath._util.values import encode_json
from towpath.core.changes import OutboxEvent
from towpath.services.outbox.receivers import Channel, NotDelivered, Receiver, ReceiverSettings, SignerSource
from towpath.services.outbox.signing import OutboxSigner

_MAX_RESPONSE_BYTES = 65_536
_RESPONSE_BODY_TIMEOUT_S = 0.5
_MAX_RETRY_AFTER_S = 24 * 3600
_HEADER_NAME = re.compile(r"(?!webhook-|content-|transfer-encoding)[a-z0-9_-]+", re.IGNORECASE | re.ASCII)
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")


class HttpReceiver(Receiver):
    kind = "http"

    def __init__(
        self, url: str, headers: Mapping[str, str], signer: OutboxSigner | None, *settings: *ReceiverSettings
    ) -> None:
        super().__init__(*settings)
        self.signer = signer
        try:
            parsed = httpx.URL(url)
            is_valid = parsed.scheme in ("http", "https") and parsed.host and 0 < (parsed.port or 80) < 65_536
        except httpx.InvalidURL, TypeError, ValueError:
            is_valid = False
        if not is_valid:
            raise InvalidValue(f"the receiver {self.name!r} needs a valid http:// or https:// URL")
        self._url = parsed.copy_with(userinfo=b"")
        self._headers = {"content-type": "application/json", "user-agent": "towpath"}
        if parsed.userinfo:
            credentials = base64.b64encode(f"{parsed.username}:{parsed.password}".encode())
            self._headers["authorization"] = f"Basic {credentials.decode()}"
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(name) and isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
                raise InvalidValue(
                    f"the header {name!r} of the receiver {self.name!r} is reserved, or is not one line of ASCII"
                )
            self._headers[name.lower()] = value

    async def connect(self, get_signer: SignerSource) -> Channel:
        limits = httpx.Limits(max_connections=self.concurrency, keepalive_expiry=2)
        # The transport loads certificates, which takes too long for the event loop.
        transport = await asyncio.to_thread(httpx.AsyncHTTPTransport, limits=limits, proxy=_find_proxy(self._url))
        return _HttpChannel(transport, self._url, self._headers, await get_signer())


class _HttpChannel:
    def __init__(
        self, transport: httpx.AsyncHTTPTransport, url: httpx.URL, headers: dict[str, str], signer: OutboxSigner
    ) -> None:
        self._transport, self._url, self._headers, self._signer = transport, url, headers, signer

    async def deliver(self, event: OutboxEvent) -> None:
        timestamp = format_instant(event.at_ms)
        body = encode_json({"id": event.id, "type": event.type, "timestamp": timestamp, "data": event.data})
        headers = self._headers | self._signer.sign(event.id, body)
        try:
            request = httpx.Request("POST", self._url, headers=headers, content=body)
            response = await self._transport.handle_async_request(request)
        except Exception as error:
            raise NotDelivered(_describe_transport_error(error)) from None
        await _discard_body(response)
        if not response.is_success:
            hint = ": redirects are not followed" if response.is_redirect else ""
            raise NotDelivered(
                f"HTTP {response.status_code}{hint}",
                retry_after_ms=_parse_retry_after_ms(response.headers.get("retry-after", "")),
                is_gone=response.status_code == httpx.codes.GONE,
            )

    async def close(self) -> None:
        await self._transport.aclose()


def _find_proxy(url: httpx.URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc.decode()) or proxy_bypass(url.host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _parse_retry_after_ms(header: str) -> int | None:
    """The header is a number of seconds or an HTTP date. Anything else is ignored."""
    try:
        delay_s = int(header) if header.isdecimal() else mktime_tz(parsedate_tz(header)) - time.time()  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return None
    return ceil(min(delay_s, _MAX_RETRY_AFTER_S) * 1000) if delay_s > 0 else None


async def _discard_body(response: httpx.Response) -> None:
    """Only the status matters. Reading a short body to its end allows the connection to be reused."""
    try:
        with contextlib.suppress(httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(_RESPONSE_BODY_TIMEOUT_S):
                async for _ in response.aiter_raw():
                    if response.num_bytes_downloaded > _MAX_RESPONSE_BYTES:
                        break
    finally:
        await response.aclose()


def _describe_transport_error(error: BaseException) -> str:
    kind = type(error).__name__
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLError):
            return f"{kind}: TLS {getattr(cause, 'reason', None) or 'failed'}"
        if isinstance(cause, socket.gaierror):
            return f"{kind}: the host's name did not resolve"
        if isinstance(cause, OSError) and cause.errno:
            return f"{kind}: {os.strerror(cause.errno)}"
        cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__ or cause.__context__
    return kind
