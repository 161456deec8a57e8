"""Normalizes database URLs, and selects the driver for one."""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec

from towpath._util.errors import InvalidValue, StoreError
from towpath.storage.database import Database
from towpath.storage.sqlite.driver import MEMORY, SqliteDatabase
lazy from towpath.storage.postgres.driver import PostgresDatabase

_POSTGRES_SCHEMES = ("postgresql", "postgres")
_SCHEME = re.compile(r"[\w+.:-]*")
_MALFORMED_SERVER_URL = re.compile(
    r"password\s*=|^\s*(host|dbname|user)\s*=|^postgres(ql)?(\+\w+)?(:|//)|^[^/\\]+:[^/\\]+@"
)
"""Matches a malformed server URL. Treated as a path, it would create a file or expose its password in an error."""


def resolve_url(url: str | os.PathLike[str] | None) -> str:
    """Make a relative path absolute now, so that a later change of the working directory cannot select another file."""
    text = os.fspath(url) if url is not None else os.environ.get("TOWPATH_DB") or "towpath.db"
    scheme, separator, rest = text.partition("://")
    if (separator and not _SCHEME.fullmatch(scheme)) or (not separator and _MALFORMED_SERVER_URL.search(text)):
        raise InvalidValue("write the database as a URL, such as postgresql://user@host/name, or as a file's path")
    if not separator:
        path = text
    elif scheme.lower().partition("+")[0] in _POSTGRES_SCHEMES:  # SQLAlchemy appends "+driver" to the scheme.
        return f"postgresql://{rest}"
    elif scheme == "memory" and not rest:
        return text
    elif scheme == "sqlite" and rest.startswith("/") and "?" not in rest:
        path = rest[1:]
    else:
        raise InvalidValue(
            f"cannot use this {scheme!r} database URL; write sqlite:///relative.db, "
            "sqlite:////absolute.db, postgresql://host/name or memory://"
        )
    if not path:
        raise InvalidValue("the database URL names no file; write sqlite:///shop.db, or memory:// to keep nothing")
    return "memory://" if path == MEMORY else f"sqlite:///{os.path.abspath(os.path.expanduser(path))}"


def require_asyncpg() -> None:
    if not find_spec("asyncpg"):
        raise StoreError("PostgreSQL needs the asyncpg package: install Towpath with its `postgres` extra")


def create_database(url: str, clock_ms: Callable[[], int] | None = None) -> Database:
    if url.startswith(_POSTGRES_SCHEMES):
        require_asyncpg()
        return PostgresDatabase(url, clock_ms)
    return SqliteDatabase(MEMORY if url == "memory://" else url.removeprefix("sqlite:///"), clock_ms)
