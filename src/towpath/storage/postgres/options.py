"""libpq's connection options: their precedence, and those that asyncpg would otherwise ignore."""

import configparser
import os
from collections.abc import Mapping
from pathlib import Path

from towpath._util.errors import InvalidValue

ENVIRONMENT_VARIABLES = {
    name: "PG" + name.upper().replace("_", "")
    for name in """host hostaddr port user password passfile options channel_binding require_auth requirepeer gssencmode
    sslmode sslnegotiation sslcert sslkey sslcertmode sslrootcert sslcrl sslcrldir sslsni ssl_min_protocol_version
    ssl_max_protocol_version min_protocol_version target_session_attrs load_balance_hosts""".split()  # noqa: SIM905
} | {"dbname": "PGDATABASE", "application_name": "PGAPPNAME", "connect_timeout": "PGCONNECT_TIMEOUT"}
AUTHENTICATION_METHODS = frozenset({"password", "md5", "gss", "sspi", "scram-sha-256", "oauth", "none"})

_TUNING_OPTIONS = (
    "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout",
    "fallback_application_name", "sslcompression", "max_protocol_version", "prepared_statement_cache_size",
)  # fmt: skip
"""These options tune other clients and do not affect security, so they are ignored."""
_UNSUPPORTED_OPTIONS = {
    # For each option: the values that match asyncpg's behavior, and the advice for any other value.
    "gssencmode": (("disable", "prefer"), "set gssencmode=disable, and sslmode=verify-full for TLS"),
    "gssdelegation": (("0",), "set gssdelegation=0"),
    "requirepeer": ((), "remove it, and restrict who may write to the socket's directory"),
    "sslcertmode": (("allow",), "set sslcertmode=allow; a certificate is sent if sslcert or its default file exists"),
    "sslcrldir": ((), "remove it, concatenate its files, and name the result with sslcrl"),
    "sslsni": (("1",), "set sslsni=1; no name is sent if the host is an IP address"),
    "min_protocol_version": (("3.0",), "set min_protocol_version=3.0"),
}
_CHOICES = {
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "channel_binding": ("disable", "prefer", "require"),
    "load_balance_hosts": ("disable", "random"),
    "pgbouncer": ("true", "false"),
}


def resolve_options(url_options: Mapping[str, str]) -> dict[str, str]:
    """As in libpq, the URL overrides the service file, which overrides the environment."""
    options = {name: value for name, variable in ENVIRONMENT_VARIABLES.items() if (value := os.environ.get(variable))}
    if os.environ.get("PGREQUIRESSL") == "1":
        options.setdefault("sslmode", "require")
    if service := url_options.get("service") or os.environ.get("PGSERVICE"):
        options |= _replace_aliases(_read_service(service))
    options |= _replace_aliases(url_options)
    for name in ("service", *_TUNING_OPTIONS):
        options.pop(name, None)
    for name, (supported_values, advice) in _UNSUPPORTED_OPTIONS.items():
        if (value := options.pop(name, None)) and value not in supported_values:
            raise InvalidValue(f"Towpath does not support {name}={value}{describe_sources(name)}: {advice}")
    for name, choices in _CHOICES.items():
        if options.get(name, choices[0]) not in choices:
            raise InvalidValue(f"{name}{describe_sources(name)} must be one of {', '.join(choices)}")
    return options


def describe_sources(name: str) -> str:
    variable = ENVIRONMENT_VARIABLES.get(name)
    return f" (from the URL, the service file or {variable})" if variable else ""


def parse_required_methods(require_auth: str | None) -> frozenset[str]:
    """Return the authentication methods that `require_auth` allows the server to use."""
    if require_auth is None:
        return AUTHENTICATION_METHODS
    methods = set(require_auth.split(","))
    if methods <= AUTHENTICATION_METHODS:
        return frozenset(methods)
    if methods <= {f"!{method}" for method in AUTHENTICATION_METHODS}:
        return frozenset(method for method in AUTHENTICATION_METHODS if f"!{method}" not in methods)
    raise InvalidValue(
        f"require_auth{describe_sources('require_auth')} must list some of "
        f"{', '.join(sorted(AUTHENTICATION_METHODS))}, either all with the prefix ! or all without it"
    )


def _replace_aliases(source: Mapping[str, str]) -> dict[str, str]:
    options = {name: value for name, value in source.items() if value}
    if ssl := options.pop("ssl", None):
        options.setdefault("sslmode", {"true": "require", "false": "disable"}.get(ssl, ssl))
    if options.pop("requiressl", None) == "1":
        options.setdefault("sslmode", "require")
    if database := options.pop("database", None):
        options.setdefault("dbname", database)
    return options


def _read_service(service: str) -> dict[str, str]:
    paths = [Path(os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"))]
    if system_directory := os.environ.get("PGSYSCONFDIR"):
        paths.append(Path(system_directory, "pg_service.conf"))
    for path in paths:
        parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False, default_section="")
        try:
            # libpq ignores indentation, which ConfigParser treats as the continuation of a value.
            parser.read_file(map(str.strip, path.read_text("utf-8").splitlines()))
        except FileNotFoundError:
            continue
        except (OSError, UnicodeError, configparser.Error) as error:
            # The parser's message quotes the line, which may contain a password.
            raise InvalidValue(f"cannot read the service file {path}: {type(error).__name__}") from None
        if parser.has_section(service):
            return dict(parser[service])
    raise InvalidValue(
        f"the service {service!r} is not defined in {' or '.join(map(str, paths))}; name its file with PGSERVICEFILE"
    )
