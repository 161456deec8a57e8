"""Creates and backs up SQLite files."""

import os
import sqlite3
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

from towpath._util.errors import InvalidValue, NotFound, StoreError

_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
_creation_lock = threading.Lock()
"""Closing a descriptor releases all of the process's POSIX locks on the file, so no thread may connect until then."""


def create_private_file(path: str) -> None:
    """Create `path` with mode 600 unless it exists. SQLite gives the -wal and -shm files the same mode."""
    with _creation_lock, suppress(FileExistsError):
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def connect_existing(path: str) -> closing[sqlite3.Connection]:
    """Connect without creating the file."""
    return closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=rw", uri=True))


def write_backup(url: str, destination: str | os.PathLike[str], overwrite: bool) -> Path:
    """Copy one snapshot of the database, without migrating it, and return the copy's absolute path."""
    if not url.startswith("sqlite:///"):
        advice = "a memory:// database has none" if url == "memory://" else "for PostgreSQL, use pg_dump"
        raise InvalidValue(f"backup copies a SQLite file; {advice}")
    source, target = url.removeprefix("sqlite:///"), Path(os.path.realpath(os.path.expanduser(destination)))
    _check_backup_paths(source, target, overwrite)
    try:
        # mkstemp makes the file private. Its directory is the target's, so that the rename is atomic.
        descriptor, temporary_path = tempfile.mkstemp(prefix=f".{target.name}.", suffix=".tmp", dir=target.parent)
        os.close(descriptor)
        try:
            with connect_existing(source) as original, connect_existing(temporary_path) as copy:
                copy.execute("PRAGMA synchronous=FULL")
                copy.execute("PRAGMA fullfsync=ON")
                # This copies all pages in one read transaction, which blocks no writer.
                original.backup(copy)
            os.replace(temporary_path, target)
        finally:
            for suffix in ("", *_SIDECAR_SUFFIXES):
                Path(temporary_path + suffix).unlink(missing_ok=True)
        _sync_directory(target.parent)
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"cannot back up SQLite database {source} to {target}: {error}") from error
    return target


def _check_backup_paths(source: str, target: Path, overwrite: bool) -> None:
    if not os.path.isfile(source):
        raise NotFound(f"there is no database at {source}")
    if str(target) in [os.path.realpath(source) + suffix for suffix in ("", *_SIDECAR_SUFFIXES)]:
        raise InvalidValue(f"the destination {target} is a file of the database itself")
    if not target.parent.is_dir():
        raise InvalidValue(f"the destination's directory {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise InvalidValue(f"the destination {target} is not a regular file: name the file to create")
    if target.exists() and not overwrite:
        raise InvalidValue(f"the destination {target} exists: name another, or pass overwrite=True (--force)")
    for suffix in ("-wal", "-journal"):
        if os.path.exists(f"{target}{suffix}"):
            raise InvalidValue(
                f"{target}{suffix} exists, and SQLite would apply it to the copy: "
                "stop every process that uses that database, then move its files away"
            )


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows cannot open a directory, so it is skipped there."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
