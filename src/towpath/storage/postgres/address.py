"""Parses a PostgreSQL URL so that no part of a password can be mistaken for a host and shown in an error."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from towpath._util.errors import InvalidValue, StoreError
from towpath.storage.postgres.options import describe_sources, parse_required_methods, resolve_options

_HOST = r"(?:\[[^\]]+\]|[^:,/\[\]]*)(?::\d{0,5})?"
_LOCATION = re.compile(rf"{_HOST}(?:,{_HOST})*(?:/.*)?")
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:/]*))(?::(\d*))?")
_QUERY_START = re.compile(r"\?\w+=")
_PASSWORD_OPTION = re.compile(r"password=[^&]*")
_CONNECT_TIMEOUT_S = 10
_DEFAULT_PORT = 5432


class Host(NamedTuple):
    name: str
    """A host name, an IP address or a socket's directory. Empty for the default socket."""
    port: int
    ip_address: str = ""
    """From `hostaddr`, or from resolving `name`."""


@dataclass(frozen=True)
class Address:
    options: dict[str, str] = field(repr=False)
    """The options for asyncpg, which sends unknown ones to the server as settings."""
    hosts: tuple[Host, ...]
    schema: str
    pooled: bool
    """Whether the host is PgBouncer in transaction mode, which keeps no session state between transactions."""
    timeout_s: float
    location: str
    """The hosts and the database name, for messages."""
    shuffles_hosts: bool
    requires_channel_binding: bool
    authentication_methods: frozenset[str]

    @classmethod
    def parse(cls, url: str) -> Address:
        login, _, rest = url.partition("://")[2].rpartition("@")
        location, _, query = rest.partition("?")
        if _QUERY_START.search(login):
            raise InvalidValue("in the database URL, write a ? in the password as %3F, and an @ in the query as %40")
        if not _LOCATION.fullmatch(location):
            raise InvalidValue("the database URL must have the form postgresql://user:password@host:port/name")
        options = resolve_options(_parse_url_options(login, location, query))
        hosts = _combine_hosts(options.pop("host", ""), options.pop("port", ""), options.pop("hostaddr", ""))
        schema, timeout_s = options.pop("schema", "towpath"), options.pop("connect_timeout", "0")
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema):
            raise InvalidValue(f"the schema {schema!r} must be made of lower-case letters, digits and underscores")
        if not timeout_s.isdecimal():
            raise InvalidValue(f"connect_timeout{describe_sources('connect_timeout')} must be whole seconds")
        options.setdefault("application_name", "towpath")
        if len(hosts) > 1:
            options.setdefault("target_session_attrs", "read-write")
        _resolve_sslmode(options, uses_tcp=any(host.name and not host.name.startswith("/") for host in hosts))
        return cls(
            options,
            hosts,
            schema,
            pooled=options.pop("pgbouncer", None) == "true",
            timeout_s=int(timeout_s) or _CONNECT_TIMEOUT_S,
            location=location,
            shuffles_hosts=options.pop("load_balance_hosts", None) == "random",
            requires_channel_binding=options.pop("channel_binding", None) == "require",
            authentication_methods=parse_required_methods(options.pop("require_auth", None)),
        )

    def __str__(self) -> str:
        return f"PostgreSQL database {self.location}".rstrip()

    def build_error(self, cause: BaseException, error_type: type[StoreError] = StoreError) -> StoreError:
        """Keep only the first line of `cause`, since the server's details may quote users' values."""
        text = str(cause).partition("\n")[0] or type(cause).__name__
        return error_type(f"{self}: {text}")


def _parse_url_options(login: str, location: str, query: str) -> dict[str, str]:
    """As in libpq, the query overrides the rest of the URL. As in SQLAlchemy, each `host` and `port` adds to a list."""
    user, _, password = login.partition(":")
    host_list, _, database = location.partition("/")
    options = {"user": unquote(user), "password": unquote(password), "dbname": unquote(database)}
    options |= {name: unquote(value) for name, value in _split_ports(host_list).items()}
    if any(parameter and "=" not in parameter for parameter in query.split("&")):
        raise InvalidValue("each option in the database URL must have the form name=value; write & in a value as %26")
    parameters = parse_qsl(_PASSWORD_OPTION.sub(lambda option: option[0].replace("+", "%2B"), query))
    options |= parameters
    for list_name in ("hostaddr", "port", "host"):
        if values := ",".join(value for name, value in parameters if name == list_name):
            options |= _split_ports(values) if list_name == "host" else {list_name: values}
    return options


def _split_ports(host_list: str) -> dict[str, str]:
    """Convert `a:1,b:2` into the options `host` and, if any entry has one, `port`."""
    names, ports = [], []
    for entry in host_list.split(","):
        match = _HOST_AND_PORT.fullmatch(entry)  # Neither a directory nor a bare IPv6 address has a port.
        names.append(match[1] or match[2] if match else entry)
        ports.append((match and match[3]) or "")
    return {"host": ",".join(names)} | ({"port": ",".join(ports)} if any(ports) else {})


def _combine_hosts(name_list: str, port_list: str, ip_address_list: str) -> tuple[Host, ...]:
    names, ports = (name_list or ip_address_list).split(","), port_list.split(",")
    ip_addresses = ip_address_list.split(",") if ip_address_list else [""] * len(names)
    if not all(not port or (port.isdecimal() and 0 < int(port) < 65536) for port in ports):
        raise InvalidValue(f"each port{describe_sources('port')} must be a number from 1 to 65535")
    if len(ports) not in (1, len(names)) or len(ip_addresses) != len(names):
        raise InvalidValue(f"there are {len(names)} hosts: give one port or one for each, and one hostaddr for each")
    return tuple(
        Host(name or ip_address, int(ports[index % len(ports)] or _DEFAULT_PORT), ip_address)
        for index, (name, ip_address) in enumerate(zip(names, ip_addresses, strict=True))
    )


def _resolve_sslmode(options: dict[str, str], uses_tcp: bool) -> None:
    """Apply libpq's default, and reject a certificate setting that the mode would not use."""
    uses_system_roots = options.get("sslrootcert") == "system"
    mode = options.setdefault("sslmode", "verify-full" if uses_system_roots else "prefer")
    if mode == "disable" or not uses_tcp:
        return
    if uses_system_roots and mode != "verify-full":
        raise InvalidValue(f"sslrootcert=system accepts any public certificate with sslmode={mode}: use verify-full")
    for name in ("sslrootcert", "sslcrl"):
        if name in options and mode in ("allow", "prefer"):
            raise InvalidValue(
                f"{name}{describe_sources(name)} has no effect with sslmode={mode}: "
                "set sslmode=verify-full, or sslmode=disable for a server without TLS"
            )
    for name in ("sslrootcert", "sslcrl", "sslcert", "sslkey"):
        if (path := options.get(name, "system")) != "system" and not os.path.isfile(path):
            raise InvalidValue(f"the file {name}={path}{describe_sources(name)} does not exist")
