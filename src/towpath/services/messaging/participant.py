"""Message correlation's part in the engine's commits: it delivers buffered messages, and orders timers after messages.

A buffered message and a subscription that could receive it never exist together. Subscribing requires that no such
message remains, and buffering requires that no such subscription exists. Whichever commits second fails and retries.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import takewhile
from sys import maxsize

from towpath._util.stored_json import decode_stored
from towpath.core.changes import Changes
from towpath.core.instance import Origin
from towpath.core.tokens import Token, WaitKind
from towpath.core.triggers import MessageReceived
from towpath.engine.apply import InstanceBatch
from towpath.nodes.events.message_buffer import filter_message_subscriptions
from towpath.storage import correlation, pending_messages
from towpath.storage.buffered_starts import build_start_cancellation_row
from towpath.storage.correlation import BufferedMessage, BufferFilter, Receiver
from towpath.storage.database import Database, Procedure
from towpath.storage.deferrals import NEVER_MS
from towpath.storage.subscription_keys import (
    build_message_subscription_key,
    build_signal_subscription_key,
    is_per_process,
    list_message_subscription_keys,
)
from towpath.storage.writes import ConditionalWrite

_MAX_EXAMINED_COUNT = 1000
_READ_BATCH_SIZE = 64


class CorrelationParticipant:
    """Implements the engine's `MessageParticipant`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def deliver_buffered_messages(self, batches: Sequence[InstanceBatch]) -> Mapping[str, ConditionalWrite]:
        return await BufferedMessageDelivery(self._database).deliver(batches)

    async def limit_timer_watermarks(self, batches: Sequence[InstanceBatch]) -> None:
        """Keep each timer from firing before a message that was accepted earlier and is still pending."""
        oldest_ms, oldest_unrouted_ms, has_deferred = await self._database.read(pending_messages.read_summary(NEVER_MS))
        if has_deferred:
            await self._apply_deferred_messages(batches)
        if oldest_ms is None:
            return
        # A batch of timers can wait for any pending message. A batch with a trigger waits only for its own messages,
        # because otherwise a late trigger could overtake a timer that an unrelated message delays.
        triggered = {batch for batch in batches if any(request.trigger for request in batch.requests)}
        # Its sender finishes a partly routed message, so no poll would release the unrelated timers that it delayed.
        needs_keys = triggered or oldest_unrouted_ms != oldest_ms
        oldest_by_key, unexamined_ms = await self._read_oldest_by_key() if needs_keys else ({}, oldest_ms)
        for batch in batches:
            assert batch.timer_watermark_ms is not None
            times_ms = (oldest_by_key[key] for key in _list_subscription_keys(batch) if key in oldest_by_key)
            watermark_ms = min(times_ms, default=unexamined_ms) if oldest_by_key else unexamined_ms
            if batch not in triggered and oldest_unrouted_ms is not None:
                watermark_ms = min(watermark_ms, oldest_unrouted_ms)
            batch.timer_watermark_ms = min(batch.timer_watermark_ms, watermark_ms)

    async def _apply_deferred_messages(self, batches: Sequence[InstanceBatch]) -> None:
        """A deferred message can wait indefinitely, so it delays only the timers of its own receiver."""
        batches_by_id = {batch.instance_id: batch for batch in batches}
        for instance_id, accepted_ms in await self._database.read(pending_messages.list_deferred_times(batches_by_id)):
            batch = batches_by_id[instance_id]
            batch.timer_watermark_ms = min(batch.timer_watermark_ms or accepted_ms, accepted_ms)

    async def _read_oldest_by_key(self) -> tuple[dict[str, int], int]:
        """Return the earliest acceptance time by subscription key, and the time from which nothing was examined."""
        rows = await self._database.read(pending_messages.list_oldest(NEVER_MS, _MAX_EXAMINED_COUNT))
        oldest_by_key: dict[str, int] = {}
        for accepted_ms, pending in rows:
            if isinstance(pending, pending_messages.Message):
                oldest_by_key.setdefault(build_message_subscription_key(pending.name, pending.key), accepted_ms)
            elif not pending.starts_only:
                oldest_by_key.setdefault(build_signal_subscription_key(pending.name), accepted_ms)
        return oldest_by_key, accepted_ms if len(rows) == _MAX_EXAMINED_COUNT else maxsize


def _list_subscription_keys(batch: InstanceBatch) -> Iterator[str]:
    assert batch.instance is not None and batch.plan is not None
    for wait in (token.wait for token in batch.instance.tokens.values() if token.wait):
        if wait.kind is WaitKind.MESSAGE:
            yield from list_message_subscription_keys(wait, batch.instance, batch.plan.definition)
        elif wait.kind is WaitKind.SIGNAL:
            yield build_signal_subscription_key(wait.name)


class BufferedMessageDelivery:
    """Delivers buffered messages to the subscriptions that a group of steps has created, before those steps commit."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._now_ms = database.now_ms()
        self._checked_keys: set[str] = set()
        self._has_expired_by_key: dict[str, bool] = {}
        """For each subscription key that has messages, whether any of them is retained past its expiry."""
        self._unread: dict[BufferFilter, deque[BufferedMessage]] = {}
        self._last_read_seqs: dict[BufferFilter, int] = {}
        self._exhausted: set[BufferFilter] = set()

    async def deliver(self, batches: Sequence[InstanceBatch]) -> dict[str, ConditionalWrite]:
        """Return, by instance ID, the preconditions and rows to add to the instance's commit."""
        origins, keys = {}, set[str]()
        for batch in batches:
            if batch.changes and (
                subscriptions := _list_new_subscriptions(batch.changes, _get_candidates(batch.changes).values(), 0)
            ):
                origins[batch] = batch.changes.instance.origin
                keys.update(filter.subscription_key for filter, _ in subscriptions)
        if not origins:
            return {}
        start_times = await self._database.read(self._read_keys_and_start_times(origins.values(), keys))
        # Instances are served sequentially. One that still subscribes has left no message, so its preconditions hold.
        return {
            batch.instance_id: await self._deliver_to_instance(batch, started_ms)
            for batch, started_ms in zip(origins, start_times, strict=True)
        }

    async def _deliver_to_instance(self, batch: InstanceBatch, tree_started_ms: int) -> ConditionalWrite:
        """Deliver the oldest message first, so that it wins a race between subscriptions."""
        changes, write, consumed_counts = batch.changes, ConditionalWrite([], []), Counter[BufferFilter]()
        assert changes is not None
        tickets_by_filter: dict[BufferFilter, deque[str]] = {}
        heap: list[tuple[int, BufferFilter]] = []
        seen_tickets: set[str] = set()
        unseen_tokens: list[Token] = []
        # The loop ends only when a full scan finds no unseen token.
        while heap or (
            unseen_tokens := [token for ticket, token in _get_candidates(changes).items() if ticket not in seen_tickets]
        ):
            seen_tickets.update(token.ticket for token in unseen_tokens)
            for filter, ticket in _list_new_subscriptions(changes, unseen_tokens, tree_started_ms):
                if not (queue := tickets_by_filter.setdefault(filter, deque())):
                    await self._push_oldest(filter, heap)
                queue.append(ticket)
            if not heap:
                continue
            _, filter = heappop(heap)
            queue, unseen_tokens = tickets_by_filter[filter], []
            while queue and not ((token := changes.instance.tokens.get(queue[0])) and token.wait):
                queue.popleft()
            if queue:
                message = self._unread[self._normalize_filter(filter)].popleft()
                received = MessageReceived(queue[0], decode_stored(message.payload))
                business_key = changes.instance.business_key
                batch.apply(received, self._now_ms, message.transition_count)
                correlation.consume_buffered_message(write, message, filter.receiver, batch.instance_id)
                write.rows.append(build_start_cancellation_row(message.uid, filter.receiver))
                consumed_counts[filter] += 1
                if changes.instance.business_key == business_key:
                    await self._push_oldest(filter, heap)
                    unseen_tokens = _list_unseen_tokens(changes, seen_tickets)
                else:
                    # The message has changed a computed business key, so the filters are outdated.
                    tickets_by_filter, heap, seen_tickets = {}, [], set()
        remaining = _list_new_subscriptions(changes, _get_candidates(changes).values(), tree_started_ms)
        for filter in {filter for filter, _ in remaining}:
            correlation.require_buffered_count(write, filter, self._now_ms, consumed_counts[filter])
        return write

    def _read_keys_and_start_times(self, origins: Collection[Origin], keys: set[str]) -> Procedure[list[int]]:
        yield from self._check_keys(keys)
        return (yield from correlation.read_tree_start_times(origins))

    def _check_keys(self, keys: set[str]) -> Procedure[None]:
        self._has_expired_by_key |= yield from correlation.find_keys_with_messages(keys, self._now_ms)
        self._checked_keys |= keys

    def _normalize_filter(self, filter: BufferFilter) -> BufferFilter:
        """Drop the start time if it makes no difference, so that instances share one read and one queue."""
        if self._has_expired_by_key[filter.subscription_key]:
            return filter
        return filter._replace(tree_started_ms=self._now_ms)

    async def _push_oldest(self, filter: BufferFilter, heap: list[tuple[int, BufferFilter]]) -> None:
        """Push the oldest message that `filter` selects, if there is one, onto `heap`."""
        if filter.subscription_key not in self._checked_keys:
            await self._database.read(self._check_keys({filter.subscription_key}))
        if filter.subscription_key not in self._has_expired_by_key:
            return
        shared = self._normalize_filter(filter)
        unread = self._unread.setdefault(shared, deque())
        if not unread and shared not in self._exhausted:
            after_seq = self._last_read_seqs.get(shared, 0)
            unread += await self._database.read(
                correlation.read_buffered_messages(shared, self._now_ms, after_seq, _READ_BATCH_SIZE)
            )
            if len(unread) < _READ_BATCH_SIZE:
                self._exhausted.add(shared)
            else:
                self._last_read_seqs[shared] = unread[-1].seq
        if unread:
            heappush(heap, (unread[0].seq, filter))


def _get_candidates(changes: Changes) -> Mapping[str, Token]:
    """Return, by ticket, the tokens that may have a subscription key that is not stored yet."""
    return changes.instance.tokens if changes.has_new_business_key else changes.added_tokens


def _list_new_subscriptions(
    changes: Changes, tokens: Iterable[Token], tree_started_ms: int
) -> list[tuple[BufferFilter, str]]:
    """Return the filters and the ticket of each of `tokens` that may subscribe to a message under a new key."""
    definition, has_new_business_key = changes.plan.definition, changes.has_new_business_key
    return [
        (BufferFilter(key, Receiver(definition.id, is_per_process(definition, wait)), tree_started_ms), token.ticket)
        for token in filter_message_subscriptions(tokens)
        if (wait := token.wait) and (has_new_business_key or token.ticket not in changes.removed_tokens)
        for key in list_message_subscription_keys(wait, changes.instance, definition)
    ]


def _list_unseen_tokens(changes: Changes, seen_tickets: set[str]) -> list[Token]:
    """New tokens are appended to `added_tokens` and changed ones keep their position, so only its end is scanned."""
    return [
        changes.added_tokens[ticket]
        for ticket in takewhile(lambda ticket: ticket not in seen_tickets, reversed(changes.added_tokens))
    ][::-1]
