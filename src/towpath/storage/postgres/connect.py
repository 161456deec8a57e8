"""Opens one connection as libpq does: it tries each address of each host in turn, with a separate timeout."""

import asyncio
import os
import random
import socket
import ssl
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

import asyncpg

from towpath._util.errors import InvalidValue
from towpath.storage.postgres.address import Address, Host
from towpath.storage.postgres.auth import AuthenticationFilter, AuthenticationRejected
from towpath.storage.postgres.options import AUTHENTICATION_METHODS

_NEXT_HOST_ERRORS = (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched)


class Connector:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._timed_out_hosts: set[Host] = set()
        """These are tried last, so that only the first connection after a failover waits for an unreachable host."""

    async def connect(self, **arguments: Any) -> Any:
        """`arguments` are passed to `asyncpg.connect`."""
        hosts, errors = list(self.address.hosts), dict[str, Exception]()
        if self.address.shuffles_hosts:
            random.shuffle(hosts)
        hosts.sort(key=self._timed_out_hosts.__contains__)
        target = self.address.options.get("target_session_attrs", "any")
        for attributes in ("standby", "any") if target == "prefer-standby" else (target,):
            for host in hosts:
                if connection := await self._try_host(host, arguments | {"target_session_attrs": attributes}, errors):
                    return connection
        raise ConnectionError("; ".join(f"{label}: {_describe_error(error)}" for label, error in errors.items()))

    async def _try_host(self, host: Host, arguments: dict[str, Any], errors: dict[str, Exception]) -> Any:
        """Return the connection, or add the failures to `errors` and return None."""
        label = f"host {host.name or 'default'} port {host.port}"
        try:
            endpoints = await self._resolve_host(host)
        except OSError as error:
            errors[label], endpoints = error, []
        for endpoint in sorted(endpoints, key=self._timed_out_hosts.__contains__):
            try:
                connection = await self._connect_endpoint(endpoint, arguments)
            except _NEXT_HOST_ERRORS as error:
                errors[f"{label} at {endpoint.ip_address}" if endpoint.ip_address else label] = error
                if isinstance(error, TimeoutError):
                    self._timed_out_hosts |= {host, endpoint}
            else:
                self._timed_out_hosts -= {host, endpoint}
                return connection
        return None

    async def _resolve_host(self, host: Host) -> list[Host]:
        if host.ip_address or not host.name or host.name.startswith("/") or _is_ip_address(host.name):
            return [host]
        async with asyncio.timeout(self.address.timeout_s):
            records = await asyncio.get_running_loop().getaddrinfo(host.name, host.port, type=socket.SOCK_STREAM)
        return [host._replace(ip_address=str(ip)) for ip in dict.fromkeys(record[4][0] for record in records)]

    async def _connect_endpoint(self, host: Host, arguments: dict[str, Any]) -> Any:
        address, options = self.address, self.address.options
        loop = _ConnectionLoop(address, host.ip_address)
        if options.get("sslrootcert") == "system" and options["sslmode"] == "verify-full":
            arguments = arguments | {"ssl": _create_system_tls_context(options)}
        try:
            connection = await asyncpg.connect(
                f"postgresql://?{urlencode(options)}",
                host=host.name or None,
                port=host.port,
                timeout=address.timeout_s,
                loop=loop if host.ip_address or loop.filters_authentication else None,
                **arguments,
            )
        except OSError, asyncpg.PostgresError:
            if loop.rejection:
                raise address.build_error(loop.rejection) from None
            raise
        if loop.filters_authentication and not loop.is_authenticated:
            connection.terminate()
            raise address.build_error(AuthenticationRejected("this asyncpg version bypasses the authentication checks"))
        return connection


class _ConnectionLoop:
    """A proxy of the running loop for one connection, since asyncpg has no other hook into its transport.

    It connects to a given IP address while TLS and the password file still see the host name, and inserts the
    `AuthenticationFilter`.
    """

    def __init__(self, address: Address, ip_address: str) -> None:
        self._loop: Any = asyncio.get_running_loop()
        self._address, self._ip_address = address, ip_address
        self.filters_authentication = (
            address.requires_channel_binding or address.authentication_methods != AUTHENTICATION_METHODS
        )
        self.is_authenticated = False
        self.rejection: AuthenticationRejected | None = None

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, attribute := getattr(self._loop, name))
        return attribute

    async def create_connection(self, factory: Callable[[], Any], host: str, port: int, **options: Any) -> Any:
        if options.get("ssl"):
            options["server_hostname"] = host
        return await self._create_transport(
            self._loop.create_connection, factory(), self._ip_address or host, port, **options
        )

    async def create_unix_connection(self, factory: Callable[[], Any], path: str) -> Any:
        return await self._create_transport(self._loop.create_unix_connection, factory(), path)

    async def start_tls(self, transport: Any, *arguments: Any, **options: Any) -> Any:
        if self.filters_authentication:
            transport = transport.transport
        return self._wrap_transport(await self._loop.start_tls(transport, *arguments, **options))

    async def _create_transport(self, create: Callable[..., Any], protocol: Any, *location: Any, **options: Any) -> Any:
        if self.filters_authentication and isinstance(protocol, asyncpg.protocol.Protocol):
            protocol_filter = AuthenticationFilter(self._address, self._record_result, protocol=protocol)
            transport, _ = await create(lambda: protocol_filter, *location, **options)
            return transport, protocol
        transport, _ = await create(lambda: protocol, *location, **options)
        return self._wrap_transport(transport), protocol

    def _wrap_transport(self, transport: Any) -> Any:
        """After negotiating TLS, with either result, asyncpg moves the transport to its main protocol."""
        if transport and self.filters_authentication:
            return AuthenticationFilter(self._address, self._record_result, transport=transport)
        return transport

    def _record_result(self, rejection: AuthenticationRejected | None) -> None:
        self.is_authenticated, self.rejection = rejection is None, self.rejection or rejection


def _create_system_tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    """asyncpg takes root certificates from a file only, and applies no other TLS option to a given context."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    context.set_alpn_protocols(["postgresql"])
    for name, attribute in ("ssl_min_protocol_version", "minimum"), ("ssl_max_protocol_version", "maximum"):
        if version := options.get(name):
            if version not in ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"):
                raise InvalidValue(f"{name} must be TLSv1, TLSv1.1, TLSv1.2 or TLSv1.3")
            setattr(context, f"{attribute}_version", ssl.TLSVersion[version.replace(".", "_")])
    if revocation_list := options.get("sslcrl") or _find_default_file("root.crl"):
        context.load_verify_locations(revocation_list)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if certificate := options.get("sslcert") or _find_default_file("postgresql.crt"):
        key = options.get("sslkey") or _find_default_file("postgresql.key")
        context.load_cert_chain(certificate, key, options.get("sslpassword", ""))
    return context


def _find_default_file(name: str) -> str | None:
    path = os.path.expanduser(f"~/.postgresql/{name}")
    return path if os.path.isfile(path) else None


def _is_ip_address(name: str) -> bool:
    return ":" in name or name.replace(".", "").isdecimal()


def _describe_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer within connect_timeout"
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return "does not match target_session_attrs"
    return str(error).partition("\n")[0] or type(error).__name__
