"""Opens and closes the session of an `App`, and redirects calls from simulated handlers to the simulation's session."""

import asyncio
import os

from towpath._util.errors import InvalidValue, TowpathError
from towpath.app.session import Session, Settings
from towpath.app.transactions import DeferredInsert, TransactionQueue
from towpath.services.outbox.receivers import Receiver
from towpath.services.simulation import SimulationState, current_simulation
from towpath.storage.external_transaction import ExternalTransaction, PendingMessageRow
from towpath.storage.pending_messages import insert_queued


class AppSimulation(SimulationState):
    """A simulation in which calls on the `real` app go to the `simulated` one."""

    def __init__(self, real: SessionManager, simulated: SessionManager) -> None:
        super().__init__()
        self.real, self.simulated = real, simulated


class SessionManager:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.session: Session | None = None

    def find_simulation(self) -> AppSimulation | None:
        """Return the simulation of this app that runs the calling code, if any."""
        simulation = current_simulation.get()
        return simulation if isinstance(simulation, AppSimulation) and simulation.real is self else None

    def find_session(self) -> Session | None:
        if (simulation := self.find_simulation()) is None:
            return self.session
        if simulation.simulated.session is None:
            raise TowpathError("cannot call the app: the simulation that started this handler has ended")
        return simulation.simulated.session

    def find_process_session(self) -> Session | None:
        """Like `find_session`, but ignore a session that was inherited through `fork()`."""
        session = self.find_session()
        return session if session and session.pid == os.getpid() else None

    def get_session(self) -> Session:
        session = self.find_session()
        if session is None or session.loop is not asyncio.get_running_loop():
            raise TowpathError(
                "the app is not open on this event loop: use it inside `async with app`, or use app.sync"
            )
        return session

    async def open(self, work: bool) -> None:
        if self.find_simulation():
            return
        if self.find_process_session():
            raise TowpathError("the app is already open")
        for task in self.settings.tasks.values():
            task.check_annotations()  # A forward reference was not defined yet at registration.
        session = Session(self.settings)
        await session.open(work)
        self.session = session

    async def close(self) -> None:
        if self.session and not self.find_simulation():
            try:
                await self.session.close()
            finally:
                self.session = None
                if self.settings.url == "memory://":
                    self.settings.pins.clear()

    def add_receiver(self, receiver: Receiver) -> None:
        if self.find_session():
            raise TowpathError(f"add the receiver {receiver.name!r} before the app is opened, which registers it")
        if self.settings.receivers.setdefault(receiver.name, receiver) is not receiver:
            raise InvalidValue(f"the receiver {receiver.name!r} is already registered; give this one another name")

    def create_queue(self, transaction: object) -> TransactionQueue:
        """Return the queue for a call that has a `transaction` argument."""
        if isinstance(transaction, DeferredInsert):
            store = transaction.reader or self.get_session()
            return TransactionQueue(store.database, store.catalog, transaction.insert)
        session = self.get_session()
        if not self.find_simulation():
            connection = ExternalTransaction(transaction, self.settings.url)
            return TransactionQueue(session.database, session.catalog, connection.insert)

        # `transaction` is a connection to the real database, so the row goes to the simulation's database instead.
        async def insert(row: PendingMessageRow) -> bool:
            await session.database.write(insert_queued(row.accepted_ms, row.document, row.message_identity))
            return True

        return TransactionQueue(session.database, session.catalog, insert)
