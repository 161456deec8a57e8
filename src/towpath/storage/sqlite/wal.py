"""Checkpoints and resets of SQLite's write-ahead log (WAL).

Some versions have the WAL-reset bug (sqlite.org/wal.html#walresetbug). If one connection's commit resets a fully
checkpointed WAL just after another has begun a checkpoint, that checkpoint marks the new frames as copied, and
those transactions are later lost. On such a version, Towpath avoids both sides of the race:

- It checkpoints only while it holds the write lock, so nobody can reset the WAL meanwhile.
- A second connection holds a read transaction across each commit. If the commit resets the WAL, that reader has read
  lock 0, without which no checkpoint marks a frame. It is held until every checkpoint that may have begun earlier ends.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

CHECKPOINT_PAGE_COUNT = 4000
_FRAME_HEADER_SIZE = 24
_SALT_BYTES = slice(16, 24)
_CHECKPOINT_TIMEOUT_S = 1
"""A FULL checkpoint waits for the guard's reader in turn. It holds the write lock, so it cannot be in the race."""


def has_wal_reset_bug(version: tuple[int, ...]) -> bool:
    """Fixed in 3.51.3, and backported to 3.44.6 and 3.50.7."""
    return not (version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51) or (3, 44, 6) <= version < (3, 45))


class WriteAheadLog:
    """Manages the WAL for the connection `writer`. It owns `helper`, a second connection to the same file."""

    def __init__(self, writer: sqlite3.Connection, helper: sqlite3.Connection) -> None:
        self._writer, self._helper = writer, helper
        self._path = writer.execute("PRAGMA database_list").fetchall()[0][2] + "-wal"
        page_size = writer.execute("PRAGMA page_size").fetchall()[0][0]
        self._max_size: int = CHECKPOINT_PAGE_COUNT * (page_size + _FRAME_HEADER_SIZE)
        # A reset shrinks the file to this size, so a larger file is due for a checkpoint.
        writer.execute(f"PRAGMA journal_size_limit={self._max_size}")

    def close(self) -> None:
        self._helper.close()

    def is_checkpoint_due(self) -> bool:
        return os.path.getsize(self._path) > self._max_size

    def run_checkpoint(self) -> bool:
        """End the current write transaction, which must be empty. Return True if every frame was copied."""
        try:
            [(is_busy, frame_count, copied_count)] = self._helper.execute("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            self._writer.rollback()
        return not is_busy and frame_count == copied_count

    @contextmanager
    def guard_reset(self) -> Iterator[None]:
        """Guard a commit. This blocks checkpoints, so acquire the write lock first where possible."""
        self._helper.execute("BEGIN")
        try:
            self._helper.execute("PRAGMA schema_version").fetchall()
            salt = self._read_salt()
            try:
                yield
            finally:
                # An error here must not hide the commit's outcome.
                with suppress(sqlite3.Error, OSError):
                    if salt and salt != self._read_salt():
                        self._wait_for_checkpoints()
        finally:
            self._helper.rollback()

    def try_truncate(self, begin_write: Callable[[], None]) -> bool:
        """Remove every old frame from the file. Return False if a reader or another writer prevented that.

        `wal_checkpoint(TRUNCATE)` would block writers while it waits for readers, and runs without the write lock if
        it cannot get that, which is the race above.
        """
        begin_write()
        if not self.run_checkpoint():
            return False
        self._writer.execute("PRAGMA journal_size_limit=0")
        try:
            begin_write()
            with self._writer, self.guard_reset():
                salt = self._read_salt()
                # Any write resets a fully checkpointed WAL. This one changes nothing.
                [(user_version,)] = self._writer.execute("PRAGMA user_version")
                self._writer.execute(f"PRAGMA user_version={user_version}")
                self._writer.commit()
                return salt != self._read_salt()
        finally:
            self._writer.execute(f"PRAGMA journal_size_limit={self._max_size}")

    def _wait_for_checkpoints(self) -> None:
        """Poll with a checkpoint that cannot copy anything, and that reports busy only while another one runs."""
        deadline_s = time.monotonic() + _CHECKPOINT_TIMEOUT_S
        while self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()[0][0] and time.monotonic() < deadline_s:
            time.sleep(0.001)

    def _read_salt(self) -> bytes:
        """The salt changes at each reset. SQLite does not lock the WAL file, so closing a descriptor is safe."""
        with open(self._path, "rb", buffering=0) as file:
            return file.read(_SALT_BYTES.stop)[_SALT_BYTES]
