"""Routes messages and signals, and fires TIMER starts.

A message is routed before its `send` returns: for each receiver to the oldest matching subscription, else to the
MESSAGE starts, else into the buffer. Each decision commits only if its preconditions hold, and is retried otherwise.

A message with several receivers takes one commit for each subscription and a final commit. Until the final commit it is
a pending message, so a worker finishes routing it if the sender crashes.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from towpath._util.concurrency import BatchLoader, KeyedLock
from towpath._util.errors import InvalidValue, NotFound, TowpathError
from towpath._util.labels import BUSINESS_KEY_LABEL, normalize_start_labels
from towpath._util.logs import log
from towpath._util.result_struct import ResultStruct
from towpath._util.stored_json import decode_stored, encode_stored
from towpath._util.time import Slot, format_instant
from towpath._util.values import encode_json
from towpath.core.faults import Refused
from towpath.core.instance import CHECKED_INPUT_DIGEST
from towpath.core.paths import apply_updates
from towpath.core.plan import MissingCapability, Plan
from towpath.core.triggers import AlreadyStarted, MessageReceived, Start, Trigger
from towpath.engine.catalog import Catalog
from towpath.engine.engine import MAX_BATCH_BYTES
from towpath.engine.group_commit import GroupCommit
from towpath.engine.requests import create_instance_id, create_start_trigger
from towpath.inputs.errors import InvalidInput
from towpath.model.configs import TriggerType
from towpath.model.nodes import parse_start_schedule
from towpath.services.cluster.delegation import Delegation
from towpath.services.messaging.candidates import (
    CorrelationCandidates,
    Lookup,
    build_start_key,
    read_candidates,
    read_message_starts,
)
from towpath.storage import buffered_starts, correlation, pending_messages, starts
from towpath.storage.commands import CLAIM_TIMEOUT_MS, build_command_row
from towpath.storage.commit import CommitBatch, commit
from towpath.storage.correlation import Receiver, Subscription, build_buffered_message_row, build_receipt_row
from towpath.storage.database import Database, Procedure, write_with_retry
from towpath.storage.message_ids import (
    DuplicateMessage,
    MessageIdConflict,
    MessageIdentity,
    build_recipient_rows,
    read_accepted_digests,
    read_queued_digests,
    reserve_message_id,
)
from towpath.storage.pending_messages import (
    REFUSED_START,
    ConflictingMessage,
    Message,
    PendingRow,
    QueuedStart,
    Signal,
    StartKeyReleased,
    build_broadcast_rows,
    decode_pending_message,
    generate_message_uid,
)
from towpath.storage.starts import DueTimerStart, StartSubscription
from towpath.storage.subscription_keys import build_message_subscription_key, is_per_process
from towpath.storage.writes import ConditionalWrite


class SendOutcome(StrEnum):
    """What happened to a message. `kept` means that it is buffered."""

    DELIVERED = "delivered"
    STARTED = "started"
    KEPT = "kept"
    QUEUED = "queued"
    """A worker routes the message later: it was sent in a `transaction`, or no live process can run its receiver."""
    CONFLICT = "conflict"
    """The message was sent in a `transaction` with the `id` of another message. It is only listed as expired."""


class Sent(ResultStruct, frozen=True):
    """The result of `send`: its outcome, and the IDs of the instances that received the message or that it started."""

    outcome: SendOutcome
    instance_ids: tuple[str, ...] = ()


class Undeliverable(Refused):
    """A message with a `ttl` of 0 matched no subscription and started no instance."""


class AmbiguousMessage(Refused):
    """Several instances of a Camunda process wait for the message, and its `key` does not select one."""

    def __init__(self, message: Message) -> None:
        cause = "it has no key" if message.key is None else "they have the same business key"
        super().__init__(
            f"several instances wait for the message {message.name!r} and {cause}: "
            "pass the ID or a unique business key of one instance as key"
        )


class MessageRouter:
    def __init__(self, database: Database, catalog: Catalog, writer: GroupCommit, delegation: Delegation) -> None:
        self._database, self._catalog, self._writer, self._delegation = database, catalog, writer, delegation
        self._candidates: BatchLoader[Lookup, CorrelationCandidates] = BatchLoader(
            lambda lookups: database.read(read_candidates(lookups))
        )
        # These writes are separate from the engine's batches. Preconditions see the database as it was before a batch,
        # so a message must not be buffered in the batch that creates its subscription.
        self._writes: BatchLoader[ConditionalWrite, bool] = BatchLoader(self._write_all)
        self._subscription_key_locks, self._message_id_locks = KeyedLock(), KeyedLock()
        self.create_instance_id = create_instance_id
        """Generates the IDs of the instances that the router starts."""

    async def send(self, message: Message, accepted_ms: int) -> Sent:
        """Route `message`. If no live process can run its receiver, queue it, unless its `ttl` is 0."""
        delivered_ids: list[str] = []
        try:
            return await self._route_message(message, accepted_ms, None, delivered_ids)
        except DuplicateMessage:
            await self._finish_pending_routing(message.id)
            raise
        except MissingCapability:
            # After its first delivery, the message is already pending.
            if not delivered_ids:
                if message.ttl_ms == 0:
                    raise
                row = accepted_ms, encode_stored(message), message.build_identity()
                await write_with_retry(self._database, lambda: pending_messages.insert_queued(*row))
                self._database.notify_workers()
            return Sent(SendOutcome.QUEUED, tuple(delivered_ids))

    async def _finish_pending_routing(self, message_id: str | None) -> None:
        """Route the original of a duplicate now, so that the sender's next message cannot overtake it."""
        for row in await self._database.read(pending_messages.list_by_message_id(message_id)):
            with contextlib.suppress(MissingCapability):
                await self._route_pending(row)

    async def _route_message(
        self, message: Message, accepted_ms: int, pending_seq: int | None, delivered_ids: list[str]
    ) -> Sent:
        """`pending_seq` identifies a message that is already pending. Receivers are appended to `delivered_ids`."""
        if message.uid is None:
            message = replace(message, uid=generate_message_uid() if pending_seq is None else -pending_seq)
        subscription_key, identity = build_message_subscription_key(message.name, message.key), message.build_identity()
        # The lock keeps messages with one key in order, and stops them from competing for the same subscription.
        async with (
            self._subscription_key_locks(subscription_key),
            self._message_id_locks(message.id) if message.id else contextlib.nullcontext(),
        ):
            while True:
                expires_ms = message.get_expiry_ms(accepted_ms)
                is_late = accepted_ms < expires_ms <= self._database.now_ms()
                candidates = await self._candidates.load(
                    Lookup(message, expires_ms if is_late else None, bool(pending_seq))
                )
                write = ConditionalWrite([], [])
                if identity and not (candidates.receipts or delivered_ids):
                    if candidates.accepted_digest is not None:
                        raise identity.build_rejection(candidates.accepted_digest)
                    _reject_queued_conflict(identity, candidates.queued_digests if pending_seq is None else {})
                    reserve_message_id(write, identity, accepted_ms)
                if pending_seq is not None:
                    pending_messages.require_pending(write, pending_seq)
                    correlation.require_receipt_count(write, message.uid, len(candidates.receipts))
                    if not (candidates.match and candidates.has_several_receivers):
                        write.rows.append(pending_messages.build_deletion_row(pending_seq))
                if candidates.match is None:
                    sent = await self._start_or_buffer(message, accepted_ms, candidates, write, pending_seq is not None)
                    if sent and delivered_ids:
                        return Sent(SendOutcome.DELIVERED, (*delivered_ids, *sent.instance_ids))
                    if sent:
                        return sent
                elif await self._deliver(
                    message, accepted_ms, candidates, *candidates.match, write, pending_seq is not None
                ):
                    subscription, _ = candidates.match
                    delivered_ids.append(subscription.instance_id)
                    if candidates.has_several_receivers and (
                        pending_seq := pending_seq or await self._find_pending_seq(message)
                    ):
                        continue
                    return Sent(SendOutcome.DELIVERED, tuple(delivered_ids))
                if pending_seq is not None and not await self._is_pending(pending_seq):
                    return Sent(SendOutcome.DELIVERED if delivered_ids else SendOutcome.QUEUED, tuple(delivered_ids))

    async def trigger_once(self, instance_id: str, trigger: Trigger, identity: MessageIdentity | None) -> None:
        """Apply a trigger, unless a message with the ID of `identity` has been accepted before."""
        if identity is None:
            await self._writer.call(instance_id, trigger)
            return
        write = ConditionalWrite([], build_recipient_rows(identity.id, instance_id))
        reserve_message_id(write, identity, self._database.now_ms())
        async with self._message_id_locks(identity.id):
            queued_digests = await self._database.read(read_queued_digests([identity.id]))
            try:
                _reject_queued_conflict(identity, queued_digests)
                await self._writer.call(instance_id, trigger, write)
            except Refused:
                for digest in (await self._database.read(read_accepted_digests([identity.id]))).values():
                    raise identity.build_rejection(digest) from None
                raise

    async def signal(self, signal: Signal, accepted_ms: int, pending_seq: int | None = None) -> tuple[str, ...]:
        """Return the IDs of the started instances. Workers apply the signal to its subscriptions in batches."""
        write = _build_consuming_write(pending_seq)
        if not signal.starts_only:
            write.rows += build_broadcast_rows(signal, accepted_ms)
        starts_by_name = await self._database.read(starts.read_named_starts(TriggerType.SIGNAL, [signal.name]))
        instance_ids = [
            await self._add_start(write, start, signal, accepted_ms) for start in starts_by_name[signal.name]
        ]
        return await self._commit_starts(write, instance_ids) or ()

    async def route_pending_messages(self, limit: int) -> None:
        """A claim only avoids duplicate work: the commit that routes a message also deletes it."""
        now_ms = self._database.now_ms()
        claim = pending_messages.claim_due(now_ms, now_ms + CLAIM_TIMEOUT_MS, limit, MAX_BATCH_BYTES)
        await self.route_claimed_messages(await self._database.write(claim))

    async def route_claimed_messages(self, claimed: Sequence[PendingRow]) -> None:
        """Route the messages of one application transaction sequentially, and the others concurrently."""
        database, rows = self._database, sorted(claimed)
        rows_by_source: dict[int | None, list[PendingRow]] = {}
        if last_seqs := {row.source: row.seq for row in rows if row.source is not None}:
            # This includes earlier messages that another worker has claimed, because that worker may be slow or dead.
            for row in sorted(await database.read(pending_messages.list_by_source(last_seqs))):
                rows_by_source.setdefault(row.source, []).append(row)
        results = await asyncio.gather(
            self._route_concurrently([row for row in rows if row.source is None]),
            *map(self._route_sequentially, rows_by_source.values()),
        )
        errors = {seq: error for errors_by_seq in results for seq, error in errors_by_seq.items()}
        if deferred := {seq: error for seq, error in errors.items() if isinstance(error, MissingCapability)}:
            await self._delegation.defer_pending_messages(deferred)
        if failed_seqs := errors.keys() - deferred.keys():
            # Timers wait for older pending messages, so a message that keeps failing would block them all.
            await database.write(pending_messages.reset_accepted_times(failed_seqs, database.now_ms()))

    async def _route_sequentially(self, rows: Sequence[PendingRow]) -> dict[int, Exception]:
        """Return the error of each message that was not routed, by `seq`."""
        errors: dict[int, Exception] = {}
        attempted_count = 0
        for group_key, group in groupby(rows, _get_group_key):
            group_rows = list(group)
            group_errors = await self._route_concurrently(group_rows)
            errors |= group_errors
            attempted_count += len(group_rows)
            if attempted_count == len(rows):
                break
            for error in group_errors.values():
                if isinstance(error, MissingCapability):
                    # Later messages are deferred with this one, unless no process could ever route it.
                    blocks_rest = await self._delegation.has_capable_process(error.required)
                else:
                    blocks_rest = group_key == QueuedStart.__struct_config__.tag
                if blocks_rest:
                    return errors | {row.seq: error for row in rows[attempted_count:]}
        return errors

    async def _route_concurrently(self, rows: Sequence[PendingRow]) -> dict[int, Exception]:
        """Return the error of each message that failed, by `seq`."""

        async def try_route(row: PendingRow) -> Exception | None:
            try:
                await self._route_pending(row)
            except Exception as error:
                if not isinstance(error, MissingCapability):
                    log.error("cannot route a queued message, signal or start, will try again: %s", error)
                return error
            return None

        errors = await asyncio.gather(*map(try_route, rows))
        return {row.seq: error for row, error in zip(rows, errors, strict=True) if error}

    async def fire_timer_starts(self, limit: int) -> None:
        now_ms = self._database.now_ms()
        for due in await self._database.read(starts.list_due_timer_starts(now_ms, limit)):
            try:
                await self._fire_timer_start(due, now_ms)
            except Exception as error:
                # The same occurrence is retried later, so that it does not block the other TIMER starts.
                log.error("cannot fire the TIMER start of %r, will try again: %s", due.start.definition_id, error)
                await self._database.write(
                    starts.reschedule_timer_start(due, now_ms + CLAIM_TIMEOUT_MS, due.occurrence)
                )

    async def _fire_timer_start(self, due: DueTimerStart, now_ms: int) -> None:
        definition_id, version, node_id = due.start
        plan = await self._catalog.load_plan(definition_id, version)
        occurrence = msgspec.json.decode(due.occurrence, type=Slot)
        schedule, instance_id = parse_start_schedule(plan.nodes[node_id].config), self.create_instance_id(now_ms)
        fires, following = schedule.advance(occurrence, now_ms, plan.execution_config.max_catch_up_fires)
        trigger = _create_triggered_start(plan, version, node_id, format_instant(now_ms), now_ms)
        command = build_command_row(instance_id, trigger, now_ms, now_ms, 0) if fires else None
        due_ms, next_occurrence = (following.due_ms, encode_json(following)) if following else (None, None)
        if await self._database.write(starts.reschedule_timer_start(due, due_ms, next_occurrence, command)) and fires:
            await self._writer.wake([instance_id])

    async def _route_pending(self, row: PendingRow) -> None:
        seq, accepted_ms, pending = row.seq, row.accepted_ms, decode_pending_message(row.document)
        if isinstance(pending, QueuedStart):
            await self._start_queued(seq, pending)
        elif isinstance(pending, Message):
            await self._send_queued(seq, accepted_ms, pending)
        elif isinstance(pending, ConflictingMessage):
            await self._store_rejected_message(
                seq, accepted_ms, pending.message, MessageIdConflict(pending.message.id or "")
            )
        elif isinstance(pending, StartKeyReleased):
            await self._start_next_buffered(seq, accepted_ms, pending.start_key)
        else:
            await self.signal(pending, accepted_ms, seq)

    async def _send_queued(self, seq: int, accepted_ms: int, message: Message) -> None:
        try:
            await self._route_message(message, accepted_ms, seq, [])
        except DuplicateMessage as duplicate:
            log.info("a queued message is dropped: %s", duplicate)
            await self._writes.load(_build_consuming_write(seq))
        except Refused as rejection:
            await self._store_rejected_message(seq, accepted_ms, message, rejection)

    async def _store_rejected_message(self, seq: int, accepted_ms: int, message: Message, rejection: Refused) -> None:
        """The sender's call has returned, so store the message as expired, which an operator can list."""
        write = _build_consuming_write(seq)
        correlation.require_receipt_count(write, message.uid or -seq, 0)
        write.rows.append(build_buffered_message_row(replace(message, id=None, ttl_ms=0, uid=None), accepted_ms))
        if await self._writes.load(write):
            log.error("the queued message %r is rejected and listed as expired: %s", message.name, rejection)

    async def _start_next_buffered(self, seq: int, released_ms: int, start_key: str) -> None:
        while await self._is_pending(seq):
            write, instance_ids = _build_consuming_write(seq), []
            if next_start := await self._database.read(_dequeue_or_release(write, start_key, released_ms)):
                entry, start = next_start
                payload, transition_count = decode_stored(entry.message.payload), entry.message.transition_count
                message = Message(entry.name, entry.key, payload, transition_count=transition_count)
                instance_id = await self._add_start(write, start, message, released_ms)
                correlation.consume_buffered_message(write, entry.message, await self._get_receiver(start), instance_id)
                instance_ids.append(instance_id)
            if await self._commit_starts(write, instance_ids) is not None:
                return

    async def _start_queued(self, seq: int, pending: QueuedStart) -> None:
        now_ms = self._database.now_ms()
        try:
            await self._writer.call(pending.instance_id, pending.start, _build_consuming_write(seq))
        except (Refused, NotFound) as rejection:
            write = _build_consuming_write(seq)
            is_duplicate = isinstance(rejection, AlreadyStarted) and rejection.same_input
            if not is_duplicate:
                # The caller has returned, so the input is stored as an expired message, which an operator can list.
                start_input = {"definition": pending.start.origin.definition_id, "context": pending.start.context}
                record = Message(REFUSED_START, pending.instance_id, start_input | {"reason": str(rejection)}, ttl_ms=0)
                write.rows.append(build_buffered_message_row(record, now_ms))
            if await self._writes.load(write) and not is_duplicate:
                log.error("a queued start is refused, and kept as an expired %r message: %s", REFUSED_START, rejection)

    async def _deliver(
        self,
        message: Message,
        accepted_ms: int,
        candidates: CorrelationCandidates,
        subscription: Subscription,
        receiver: Receiver,
        write: ConditionalWrite,
        is_pending: bool,
    ) -> bool:
        """Return False if the subscription no longer exists or a precondition of `write` has failed."""
        instance_id = subscription.instance_id
        if subscription.is_ambiguous and not candidates.receipts:
            raise AmbiguousMessage(message)
        write.rows += build_recipient_rows(message.id, instance_id)
        if candidates.has_several_receivers:
            write.rows.append(build_receipt_row(message.uid, receiver, instance_id))
            if not is_pending:
                due_ms = self._database.now_ms() + CLAIM_TIMEOUT_MS
                write.rows.append(pending_messages.build_partly_routed_row(message, accepted_ms, due_ms))
        try:
            received = MessageReceived(subscription.ticket, message.payload)
            await self._writer.call(instance_id, received, write, accepted_ms, message.transition_count)
        except Refused, NotFound:
            return False
        return True

    async def _start_or_buffer(
        self,
        message: Message,
        accepted_ms: int,
        candidates: CorrelationCandidates,
        write: ConditionalWrite,
        is_pending: bool,
    ) -> Sent | None:
        """Make the final commit of a message that matches no more subscriptions. None if a precondition failed."""
        candidates.require_no_subscription(write, message)
        inputs = {} if is_pending or candidates.receipts else await self._check_input(message, candidates.starts)
        started: dict[Receiver, str] = {}
        has_buffered_start = False
        for start in candidates.starts:
            receiver = await self._get_receiver(start)
            if candidates.has_received(receiver):
                continue
            start_key = build_start_key(message, receiver.definition_id)
            if start_key is None or start_key not in candidates.held_start_keys:
                started[receiver] = await self._add_start(write, start, message, accepted_ms, inputs.get(start))
                write.rows += build_recipient_rows(message.id, started[receiver])
                if start_key:
                    buffered_starts.acquire_start_key(write, start_key)
            elif message.ttl_ms != 0:
                buffered_starts.enqueue_start(write, start_key, message.uid, receiver)
                has_buffered_start = True
        receipt_count = len(candidates.receipts) + len(started)
        if not receipt_count and message.ttl_ms == 0 and not is_pending:
            raise Undeliverable(f"nothing waits for the message {message.name!r}, and its ttl is 0")
        is_shared = candidates.has_several_receivers and message.key is not None and message.ttl_ms != 0
        if not receipt_count or has_buffered_start or is_shared:
            write.rows.append(build_buffered_message_row(message, accepted_ms, receipt_count))
            write.rows += [build_receipt_row(message.uid, *receipt) for receipt in started.items()]
        elif candidates.receipts:
            write.rows.append(correlation.build_receipt_cleanup_row(message.uid))
        instance_ids = await self._commit_starts(write, list(started.values()))
        if instance_ids is None:
            return None
        return Sent(SendOutcome.STARTED if instance_ids else SendOutcome.KEPT, instance_ids)

    async def _check_input(
        self, message: Message, starts: Iterable[StartSubscription]
    ) -> dict[StartSubscription, dict[str, Any]]:
        """Raise `InvalidInput` to the sender if no start accepts the payload. Otherwise a bad one gets an incident.

        The result has the variables of the first start that accepts it, unless its START node has a mapping.
        """
        rejection = None
        for start in starts:
            plan = await self._catalog.load_plan(start.definition_id, start.version)
            node = plan.nodes[start.node_id]
            if plan.input is None or node.effects or plan.missing_capabilities:
                return {}
            try:
                variables = apply_updates({}, node.build_updates(message.payload, {}))
                variables = plan.input.parse(variables, keeps_undeclared=bool(node.map_result or node.result_variable))
            except InvalidInput as error:
                rejection = rejection or error
            except TowpathError:
                return {}  # A fault in the mapping becomes an incident.
            else:
                return {} if node.model.mapping else {start: variables}
        if rejection:
            raise rejection
        return {}

    async def _get_receiver(self, start: StartSubscription) -> Receiver:
        plan = await self._catalog.load_plan(start.definition_id, start.version)
        return Receiver(start.definition_id, is_per_process(plan.definition))

    async def _find_pending_seq(self, message: Message) -> int | None:
        return await self._database.read(pending_messages.find_partly_routed_seq(message.uid))

    async def _is_pending(self, seq: int) -> bool:
        return await self._database.read(pending_messages.is_pending(seq))

    async def _add_start(
        self,
        write: ConditionalWrite,
        subscription: StartSubscription,
        event: Message | Signal,
        accepted_ms: int,
        checked_input: dict[str, Any] | None = None,
    ) -> str:
        definition_id, version, node_id = subscription
        now_ms, plan = self._database.now_ms(), await self._catalog.load_plan(definition_id, version)
        start_key = build_start_key(event, definition_id) if isinstance(event, Message) else None
        start = _create_triggered_start(plan, version, node_id, event.payload, now_ms, start_key)
        if checked_input is not None:
            start.context, start.origin = checked_input, replace(start.origin, input_digest=CHECKED_INPUT_DIGEST)
        if isinstance(event, Message) and plan.definition.message_correlation != "native":
            try:
                start.labels = normalize_start_labels({BUSINESS_KEY_LABEL: event.key})
            except InvalidValue:  # A key that is no valid label value still correlates, through the origin.
                start.origin = replace(start.origin, business_key=event.key)
        instance_id = self.create_instance_id(now_ms)
        write.rows.append(build_command_row(instance_id, start, accepted_ms, now_ms, event.transition_count))
        return instance_id

    async def _commit_starts(self, write: ConditionalWrite, instance_ids: Sequence[str]) -> tuple[str, ...] | None:
        if not await self._writes.load(write):
            return None
        await self._writer.wake(instance_ids)
        return tuple(instance_ids)

    async def _write_all(self, writes: Sequence[ConditionalWrite]) -> list[bool]:
        outcome = await write_with_retry(self._database, lambda: commit(CommitBatch(list(writes))))
        return [index not in outcome.failed_preconditions for index in range(len(writes))]


def _build_consuming_write(pending_seq: int | None) -> ConditionalWrite:
    """A pending message takes effect once, because the commit that routes it also deletes it."""
    write = ConditionalWrite([], [])
    if pending_seq is not None:
        pending_messages.require_pending(write, pending_seq)
        write.rows.append(pending_messages.build_deletion_row(pending_seq))
    return write


def _reject_queued_conflict(identity: MessageIdentity, queued_digests: dict[str, str]) -> None:
    """A queued duplicate is not an error: whichever of the two is routed first is accepted."""
    if queued_digests.get(identity.id, identity.digest) != identity.digest:
        raise MessageIdConflict(identity.id)


def _dequeue_or_release(
    write: ConditionalWrite, start_key: str, released_ms: int
) -> Procedure[tuple[buffered_starts.BufferedStart, StartSubscription] | None]:
    """Make `write` dequeue the next entry of `start_key`, and return it. If there is none, `write` frees the key."""
    # This is read first, so that an entry that is added after the next query fails the release.
    release = yield from buffered_starts.prepare_key_release(start_key)
    entry = yield from buffered_starts.find_next_start(start_key, released_ms)
    # If the current version has no such START, nothing starts and the messages stay listed.
    if entry and (start := (yield from read_message_starts([entry.name]))[entry.name].get(entry.definition_id)):
        write.rows.append(buffered_starts.build_dequeue_row(start_key, entry.seq))
        return entry, start
    write.extend(release)
    return None


def _create_triggered_start(
    plan: Plan, version: str, node_id: str, value: Any, now_ms: int, key: str | None = None
) -> Start:
    node = plan.nodes[node_id]
    if node.model.mapping:
        # The first step evaluates the mapping, so that a fault becomes an incident and does not block routing.
        start = create_start_trigger(plan, version, {}, now_ms, node_id, defers_input=True)
        start.event_payload = value
    else:
        variables = apply_updates({}, node.build_updates(value, {}))
        start = create_start_trigger(plan, version, variables, now_ms, node_id, defers_input=True)
    start.origin = replace(start.origin, message_key=key)
    return start


class _Header(msgspec.Struct):
    tag: str = msgspec.field(name="type")


def _get_group_key(row: PendingRow) -> str | int:
    """Adjacent starts form a group, as do messages, which the router orders by key. Each signal is its own group."""
    tag = msgspec.json.decode(row.document, type=_Header).tag
    return row.seq if tag == Signal.__struct_config__.tag else tag
