"""Enforces `require_auth` and `channel_binding=require`, which asyncpg lacks, in the wire protocol."""

import asyncio
import struct
from collections.abc import Callable
from typing import Any

lazy from scramp import ScramClient, ScramException

from towpath.storage.postgres.address import Address

_HEADER = struct.Struct("!cI")
_MAX_MESSAGE_SIZE = 65536
# The codes of PostgreSQL's authentication requests.
_OK, _CLEARTEXT, _MD5, _GSS, _GSS_CONTINUE, _SSPI, _SASL, _SASL_CONTINUE, _SASL_FINAL = 0, 3, 5, 7, 8, 9, 10, 11, 12
_METHODS_BY_CODE = {_CLEARTEXT: "password", _MD5: "md5", _GSS: "gss", _SSPI: "sspi", _SASL: "scram-sha-256"}
_PASSED_THROUGH_TYPES = (b"E", b"N", b"v")
"""ErrorResponse, NoticeResponse and NegotiateProtocolVersion."""


class AuthenticationRejected(Exception):
    """The server does not authenticate as the connection options require."""


class AuthenticationFilter(asyncio.Protocol):
    """The protocol of a connection's transport, and the transport of asyncpg's protocol, until authentication ends.

    It checks each request before asyncpg can answer it with a password, and runs the SCRAM exchange itself.
    `on_result` gets None if the server has authenticated as required, or else the reason.
    """

    def __init__(
        self,
        address: Address,
        on_result: Callable[[AuthenticationRejected | None], None],
        *,
        protocol: Any = None,
        transport: Any = None,
    ) -> None:
        self._address, self._on_result = address, on_result
        self._protocol, self.transport = protocol, transport
        self._buffer = b""
        self._method = "none"
        self._scram: Any = None
        self._is_server_verified = False
        self._captured_writes: list[bytes] | None = None

    # The transport that asyncpg sees.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)

    def set_protocol(self, protocol: Any) -> None:
        self._protocol = protocol
        self.transport.set_protocol(self)

    def write(self, data: bytes) -> None:
        if self._captured_writes is None:
            self.transport.write(data)
        else:
            self._captured_writes.append(bytes(data))

    # The protocol that the event loop sees.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self._protocol.connection_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        try:
            while len(self._buffer) >= _HEADER.size and not self.transport.is_closing():
                message_type, length = _HEADER.unpack_from(self._buffer)
                if not 4 <= length <= _MAX_MESSAGE_SIZE or message_type not in (b"R", *_PASSED_THROUGH_TYPES):
                    raise AuthenticationRejected(f"the server sent a message of type {message_type!r} before login")
                if len(self._buffer) <= length:
                    return
                message, self._buffer = self._buffer[: length + 1], self._buffer[length + 1 :]
                if message_type == b"R":
                    self._handle_request(message)
                else:
                    self._protocol.data_received(message)
        except (AuthenticationRejected, ScramException, UnicodeError, struct.error) as error:
            is_rejection = isinstance(error, AuthenticationRejected)
            self._on_result(AuthenticationRejected(error if is_rejection else f"SCRAM authentication failed: {error}"))
            self.transport.abort()

    def _handle_request(self, message: bytes) -> None:
        (code,), body = struct.unpack_from("!I", message, _HEADER.size), message[_HEADER.size + 4 :]
        if code == _OK:
            self._finish(message)
        elif code in _METHODS_BY_CODE and self._method == "none":
            self._method = _METHODS_BY_CODE[code]
            self._check_method()
            if code == _SASL:
                self._begin_scram(body.decode().split("\0"))
            else:
                self._protocol.data_received(message)
        elif code == _SASL_CONTINUE and self._scram:
            self._scram.set_server_first(body.decode())
            self.transport.write(_encode_message(b"p", self._scram.get_client_final().encode()))
        elif code == _SASL_FINAL and self._scram:
            self._scram.set_server_final(body.decode())
            self._is_server_verified = True
        elif code == _GSS_CONTINUE and self._method in ("gss", "sspi"):
            self._protocol.data_received(message)
        else:
            raise AuthenticationRejected(f"the server sent an unexpected authentication request (code={code})")

    def _check_method(self) -> None:
        actual = f"the server's authentication method is {self._method!r}"
        if self._method not in self._address.authentication_methods:
            raise AuthenticationRejected(f"{actual}, which require_auth does not allow")
        if self._address.requires_channel_binding and self._method != "scram-sha-256":
            raise AuthenticationRejected(f"channel_binding=require needs scram-sha-256, and {actual}")

    def _begin_scram(self, offered_mechanisms: list[str]) -> None:
        mechanism, binding = "SCRAM-SHA-256", None
        if self._address.requires_channel_binding:
            if not (ssl_object := self.transport.get_extra_info("ssl_object")):
                raise AuthenticationRejected("channel_binding=require needs TLS, and this connection has none")
            mechanism, binding = "SCRAM-SHA-256-PLUS", ("tls-server-end-point", ssl_object)
        if mechanism not in offered_mechanisms:
            option = "channel_binding=require" if binding else "require_auth"
            raise AuthenticationRejected(f"{option} needs {mechanism}, which the server does not offer")
        # PostgreSQL takes the user from the startup message, and ignores the name in the exchange.
        self._scram = ScramClient([mechanism], "*", self._get_password(), channel_binding=binding)
        response = self._scram.get_client_first().encode()
        self.transport.write(_encode_message(b"p", f"{mechanism}\0".encode() + len(response).to_bytes(4) + response))

    def _get_password(self) -> str:
        """Get the password that asyncpg looked up, by sending it a cleartext request and capturing its response."""
        self._captured_writes = []
        self._protocol.data_received(_encode_message(b"R", _CLEARTEXT.to_bytes(4)))
        answer, self._captured_writes = b"".join(self._captured_writes), None
        if not (password := answer[_HEADER.size : -1].decode()):
            raise AuthenticationRejected("the server asks for a password, and none was given")
        return password

    def _finish(self, message: bytes) -> None:
        self._check_method()
        if self._scram and not self._is_server_verified:
            raise AuthenticationRejected("the server ended the SCRAM exchange without proving its identity")
        self._on_result(None)
        self.transport.set_protocol(self._protocol)
        remainder, self._buffer = self._buffer, b""
        self._protocol.data_received(message + remainder)


def _encode_message(message_type: bytes, body: bytes) -> bytes:
    return _HEADER.pack(message_type, len(body) + 4) + body
