"""Delivers outbox events. Each receiver has its own service, so an app without receivers runs none."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial

from towpath._util.concurrency import compute_backoff_ms
from towpath._util.errors import InvalidValue, reraise_if_signal
from towpath._util.logs import log
from towpath._util.time import to_milliseconds
from towpath.core.changes import OutboxEvent
from towpath.core.faults import describe_error
from towpath.services.outbox.receivers import Channel, NotDelivered, Receiver, SignerSource, Subscriber
from towpath.services.outbox.signing import OutboxSigner, SecretStore
from towpath.services.polling import PollingTask, ServiceGroup
from towpath.services.simulation import current_simulation
from towpath.storage import outbox
from towpath.storage.database import Database, write_with_retry
from towpath.storage.outbox import ClaimedEvent, EventRelease

_POLL_INTERVAL_S = 0.2
_MIN_POLL_DELAY_S = 0.01
_REGISTRATION_INTERVAL_S = 60
_ABANDONED_AFTER_MS = 3_600_000
_MAX_DRAIN_S = 5
"""How long `close` keeps delivering a backlog. The remaining events stay stored for the next process."""
_BATCH_SIZE = 200
_MAX_CONSECUTIVE_FAILURES = 3
"""This many consecutive failed events end a batch, and this many consecutive failed batches are an outage."""
_MAX_BACKOFF_MS = 10_000
_QUARANTINE_EXPIRED_CLAIM_COUNT = 2
_MAX_EXPIRED_CLAIM_COUNT = 4


class Relay:
    def __init__(
        self, database: Database, receivers: Iterable[Receiver], secrets: SecretStore, lease_ms: int, is_simulated: bool
    ) -> None:
        self._database, self._secrets, self._is_simulated = database, secrets, is_simulated
        self._workers = [
            DeliveryWorker(receiver, database, partial(self._get_signer, receiver), lease_ms)
            for receiver in receivers
            if not is_simulated or isinstance(receiver, Subscriber)
        ]
        self._services = {
            worker: PollingTask(
                "towpath-relay", f"relay events to {worker.receiver.name!r}", partial(self._poll, worker), drains=True
            )
            for worker in self._workers
        }
        self._registered_s = 0.0

    @property
    def next_due_ms(self) -> int | None:
        return min((worker.next_due_ms for worker in self._workers if worker.next_due_ms is not None), default=None)

    async def open(self, work: bool) -> None:
        if self._is_simulated:
            await self._check_no_http_receivers()
        await self._register_receivers()
        for worker in self._workers:
            if not isinstance(worker.receiver, Subscriber):
                # The order of configuration determines which receiver gets the default secret.
                await self._get_signer(worker.receiver)
        if work and not self._is_simulated:
            await self._log_abandoned_receivers()

    def start(self, group: ServiceGroup) -> None:
        if not self._is_simulated:
            for service in self._services.values():
                group.start(service)

    async def close(self, grace_s: float) -> None:
        """Deliver the due events of the receivers whose circuit is closed, and release the other claimed events."""
        for worker, service in self._services.items():
            worker.start_deadline_s = time.monotonic() + min(grace_s, _MAX_DRAIN_S)
            service.stop()
        try:
            if tasks := [service.task for service in self._services.values() if service.task]:
                await asyncio.wait(tasks, timeout=grace_s)
                for worker in self._workers:
                    worker.cancel_deliveries()
                await asyncio.wait(tasks, timeout=_MAX_DRAIN_S)
        finally:
            for service in self._services.values():
                service.cancel()
            for worker in self._workers:
                await worker.close()

    def notify_events_stored(self, events: Sequence[OutboxEvent]) -> None:
        now_ms = self._database.now_ms()
        for worker, service in self._services.items():
            if worker.paused_until_ms <= now_ms and any(worker.receiver.accepts(event.type) for event in events):
                service.schedule_poll()

    def end_pauses(self, receiver_name: str | None) -> None:
        """Let the circuit breaker of that receiver, or of every receiver, try a delivery now."""
        for worker, service in self._services.items():
            if receiver_name in (None, worker.receiver.name):
                worker.paused_until_ms = 0
                service.schedule_poll()

    async def poll_once(self) -> bool:
        """For a simulation: deliver one batch to each receiver, and return whether there was any."""
        return any([await worker.poll_once() for worker in self._workers])

    async def _poll(self, worker: DeliveryWorker) -> float:
        if time.monotonic() >= worker.start_deadline_s:
            return _POLL_INTERVAL_S
        if time.monotonic() > self._registered_s + _REGISTRATION_INTERVAL_S:
            await self._register_receivers()
        if await worker.poll_once():
            return 0
        if worker.next_due_ms is None:
            return _POLL_INTERVAL_S
        # An event that is due and could not be claimed is being claimed by another process.
        return min(_POLL_INTERVAL_S, max((worker.next_due_ms - self._database.now_ms()) / 1000, _MIN_POLL_DELAY_S))

    async def _get_signer(self, receiver: Receiver) -> OutboxSigner:
        return receiver.signer or await self._secrets.get_receiver_signer(receiver.name)

    async def _register_receivers(self) -> None:
        """It never removes a registration, so an old process that restarts during a rolling deploy loses no events."""
        self._registered_s, now_ms = time.monotonic(), self._database.now_ms()
        if registrations := [
            outbox.Registration(worker.receiver.name, type, worker.receiver.kind, now_ms)
            for worker in self._workers
            for type in worker.receiver.types
        ]:
            await write_with_retry(self._database, partial(outbox.register_receivers, registrations))

    async def _check_no_http_receivers(self) -> None:
        for registration in await self._database.read(outbox.list_registrations()):
            if registration.kind != Subscriber.kind:
                raise InvalidValue(
                    f"the database keeps events for the receiver {registration.name!r}, and a worker would post it "
                    "simulated ones; give simulations a database of their own"
                )

    async def _log_abandoned_receivers(self) -> None:
        for registration in await self._database.read(outbox.list_registrations()):
            if registration.seen_ms < self._database.now_ms() - _ABANDONED_AFTER_MS:
                log.warning(
                    "events of the type %r are kept for %r, which no process has asked for in the last hour; "
                    "see `towpath receivers` and `towpath forget`",
                    registration.type,
                    registration.name,
                )


class _Batch:
    def __init__(self, events: list[ClaimedEvent], start_deadline_s: float) -> None:
        self.unsent, self.start_deadline_s = deque(events), start_deadline_s
        self.delivered: list[int] = []
        self.failed: list[EventRelease] = []
        self.consecutive_failure_count = 0
        self.suspended_until_ms = 0
        """Set when the receiver has asked for no more requests."""


class DeliveryWorker:
    """Delivers the events of one receiver: it claims a batch, sends it, and stores the outcomes.

    It has a circuit breaker: while the receiver fails, it backs off and sends one probe event after each delay.
    """

    def __init__(self, receiver: Receiver, database: Database, get_signer: SignerSource, lease_ms: int) -> None:
        self.receiver, self._database, self._get_signer, self._lease_ms = receiver, database, get_signer, lease_ms
        self.next_due_ms: int | None = None
        """As of the last poll."""
        self.paused_until_ms = 0
        self.start_deadline_s = float("inf")
        """Set at shutdown. No delivery starts after this monotonic time."""
        self._channel: Channel | None = None
        self._senders: list[asyncio.Task[None]] = []
        self._failed_batch_count = 0

    async def poll_once(self) -> bool:
        """Deliver one batch. Return whether there was one, in which case there can be more."""
        database, receiver = self._database, self.receiver
        due_ms = await database.read(outbox.read_next_due_ms(receiver.name))
        self.next_due_ms = None if due_ms is None else max(due_ms, self.paused_until_ms)
        if self.next_due_ms is None or self.next_due_ms > database.now_ms():
            return False
        channel = self._channel = self._channel or await receiver.connect(self._get_signer)
        # Deliveries begin in the first half of the lease, so each outcome is stored before the claim expires.
        start_deadline_s = time.monotonic() + self._lease_ms / 2000
        claim_id, now_ms, is_probe = os.urandom(8).hex(), database.now_ms(), self._failed_batch_count > 0
        claimed_until_ms = now_ms + self._lease_ms + receiver.timeout_ms
        limit = 1 if is_probe else max(_BATCH_SIZE, receiver.concurrency)
        events = await database.write(
            outbox.claim_events(receiver.name, claim_id, now_ms, claimed_until_ms, limit, is_probe)
        )
        if not events:
            return False
        if isinstance(receiver, Subscriber) and not (events := await self._apply_quarantine(claim_id, events, now_ms)):
            return True
        batch = _Batch(events, start_deadline_s)
        sender_count = 1 if current_simulation.get() else min(receiver.concurrency, len(events))
        self._senders = [asyncio.create_task(self._send_events(channel, batch)) for _ in range(sender_count)]
        try:
            await asyncio.wait(self._senders)
        finally:
            self.cancel_deliveries()
        released = batch.failed + [_build_unsent_release(claimed, now_ms) for claimed in batch.unsent]
        if batch.suspended_until_ms:
            await write_with_retry(database, partial(outbox.suspend_receiver, receiver.name, batch.suspended_until_ms))
        await write_with_retry(database, lambda: outbox.end_claim(claim_id, batch.delivered, released))
        await self._update_circuit_breaker(batch)
        return True

    def cancel_deliveries(self) -> None:
        """The events of the cancelled deliveries are released, and no attempt is counted."""
        for sender in self._senders:
            sender.cancel()

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()

    async def _apply_quarantine(self, claim_id: str, events: list[ClaimedEvent], now_ms: int) -> list[ClaimedEvent]:
        """An event can make its subscriber crash the process. Such an event is delivered alone."""
        quarantined = next(
            (claimed for claimed in events if claimed.expired_claim_count >= _QUARANTINE_EXPIRED_CLAIM_COUNT), None
        )
        if quarantined is None:
            return events
        released = [_build_unsent_release(claimed, now_ms) for claimed in events if claimed is not quarantined]
        if is_dead_lettered := quarantined.expired_claim_count >= _MAX_EXPIRED_CLAIM_COUNT:
            expired_count = quarantined.expired_claim_count
            reason = f"its process died or stalled {expired_count} times, the last two with this event alone"
            log.error("dead-lettered event %s for %r: %s", quarantined.event.id, self.receiver.name, reason)
            released.append(EventRelease(quarantined.seq, quarantined.attempts, None, reason))
        await write_with_retry(self._database, lambda: outbox.end_claim(claim_id, (), released))
        return [] if is_dead_lettered else [quarantined]

    async def _send_events(self, channel: Channel, batch: _Batch) -> None:
        while (
            batch.unsent
            and batch.consecutive_failure_count < _MAX_CONSECUTIVE_FAILURES
            and time.monotonic() < self.start_deadline_s
        ):
            claimed = batch.unsent.popleft()
            try:
                await self._deliver_event(channel, claimed, batch)
            except asyncio.CancelledError:
                batch.unsent.append(claimed)
                raise
            if batch.suspended_until_ms or time.monotonic() > batch.start_deadline_s:
                return

    async def _deliver_event(self, channel: Channel, claimed: ClaimedEvent, batch: _Batch) -> None:
        receiver, event = self.receiver, claimed.event
        if not receiver.accepts(event.type):
            # During a rolling deploy another process may subscribe to this type.
            reason = "the receiver is not configured for this type; if that is intended, forget the type"
            batch.failed.append(self._build_failure_release(claimed, reason, None))
            return
        deadline, sender = asyncio.timeout(receiver.timeout_ms / 1000), asyncio.current_task()
        try:
            async with deadline:
                await channel.deliver(event)
        except BaseException as error:
            reraise_if_signal(error)
            if sender and (sender.cancelling() or not sender.get_loop().is_running()):
                raise asyncio.CancelledError from None
            if deadline.expired():
                failure = self._build_failure_release(
                    claimed, f"timed out after {receiver.timeout_ms / 1000:g} s", None
                )
            elif isinstance(error, NotDelivered) and error.is_gone:
                log.error("receiver %r responded with 410 and is disabled; `towpath resend` enables it", receiver.name)
                batch.suspended_until_ms = outbox.DISABLED_MS
                failure = EventRelease(claimed.seq, claimed.attempts + 1, self._database.now_ms(), str(error))
            elif isinstance(error, NotDelivered):
                failure = self._build_failure_release(claimed, str(error), None)
                if error.retry_after_ms:
                    until_ms = self._database.now_ms() + error.retry_after_ms
                    batch.suspended_until_ms = max(batch.suspended_until_ms, until_ms)
            else:
                failure = self._build_failure_release(claimed, describe_error(error), error)
            batch.failed.append(failure)
            batch.consecutive_failure_count += 1
        else:
            batch.delivered.append(claimed.seq)
            batch.consecutive_failure_count = 0

    def _build_failure_release(self, claimed: ClaimedEvent, reason: str, error: BaseException | None) -> EventRelease:
        name, id, attempts = self.receiver.name, claimed.event.id, claimed.attempts + 1
        delay_ms = self.receiver.retry.next_delay_ms(attempts)
        if delay_ms is None:
            log.error(
                "dead-lettered event %s for %r at attempt %d: %r", id, name, attempts, error or reason, exc_info=error
            )
            return EventRelease(claimed.seq, attempts, None, reason)
        if attempts == 1:
            log.warning("event %s was not delivered to %r, will retry: %r", id, name, error or reason, exc_info=error)
        return EventRelease(claimed.seq, attempts, self._database.now_ms() + delay_ms, reason)

    async def _update_circuit_breaker(self, batch: _Batch) -> None:
        database, now_ms = self._database, self._database.now_ms()
        if batch.consecutive_failure_count >= (_MAX_CONSECUTIVE_FAILURES if batch.delivered else 1):
            self._failed_batch_count += 1
            retry = self.receiver.retry
            max_delay_ms = min(to_milliseconds(retry.max_delay), _MAX_BACKOFF_MS)
            delay_ms = compute_backoff_ms(
                self._failed_batch_count, to_milliseconds(retry.delay), max_delay_ms, jitter=retry.jitter
            )
            self.paused_until_ms = now_ms + round(delay_ms)
        elif batch.delivered:
            had_outage, self._failed_batch_count = self._failed_batch_count >= _MAX_CONSECUTIVE_FAILURES, 0
            if had_outage:
                name = self.receiver.name
                log.info("the receiver %r has recovered", name)
                await write_with_retry(database, partial(outbox.make_events_due, name, now_ms))


def _build_unsent_release(claimed: ClaimedEvent, now_ms: int) -> EventRelease:
    return EventRelease(claimed.seq, claimed.attempts, min(claimed.event.at_ms, now_ms), None)
