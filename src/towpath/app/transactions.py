"""Starts, messages and signals that are written inside the application's own transaction.

Validation reads through Towpath's connections and never writes through them, because on SQLite the caller may hold the
only write lock. The caller's connection runs only an INSERT: a read could give it a snapshot too old for a write.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from towpath._util.stored_json import encode_stored
from towpath.app.session import Settings
from towpath.core.triggers import AlreadyStarted
from towpath.engine.catalog import Catalog
from towpath.storage.database import Database, Procedure
from towpath.storage.external_transaction import PendingMessageRow, get_dialect, read_database_id, require_ready_file
from towpath.storage.instances import read_origin
from towpath.storage.message_ids import detect_id_conflict
from towpath.storage.pending_messages import Message, PendingMessage, QueuedStart
from towpath.storage.urls import create_database


class TransactionReader:
    """The database and catalog that validate a call while the app is not open."""

    def __init__(self, settings: Settings) -> None:
        self._url = settings.url
        self.database = create_database(settings.url, settings.clock_ms)
        self.catalog = Catalog(self.database, settings.execution_config, settings.pins)

    async def open(self) -> None:
        if get_dialect(self._url) == "sqlite":
            require_ready_file(self._url)
        await self.database.open()


@dataclass
class DeferredInsert:
    """Replaces a blocking connection in a call, and records the row that the connection's thread then inserts."""

    reader: TransactionReader | None
    row: PendingMessageRow | None = None

    async def insert(self, row: PendingMessageRow) -> bool:
        self.row = row
        return True


@dataclass
class TransactionQueue:
    """Validates a pending message against `database`, and writes it with `insert`."""

    database: Database
    catalog: Catalog
    insert: Callable[[PendingMessageRow], Awaitable[bool]]

    async def put(self, pending: PendingMessage) -> bool:
        """Return False on a message ID conflict. An exception would roll back the caller's transaction."""
        message_identity = pending.build_identity() if isinstance(pending, Message) else None
        identity = await self.database.read(_check_and_read_database_id(pending))
        row = PendingMessageRow(self.database.now_ms(), encode_stored(pending), identity, message_identity)
        has_conflict = message_identity is not None and await self.database.read(detect_id_conflict(message_identity))
        if has_conflict:
            await self.insert(row.to_conflict())
            return False
        return await self.insert(row)


def _check_and_read_database_id(pending: PendingMessage) -> Procedure[str]:
    """Reject a start whose instance ID is in use, and return the unique ID of the app's database."""
    if isinstance(pending, QueuedStart) and (origin := (yield from read_origin(pending.instance_id))):
        raise AlreadyStarted(pending.instance_id, origin.input_digest == pending.start.origin.input_digest)
    return (yield from read_database_id())
