"""Finds the subscription or the START nodes that can receive a message. Each receiver gets a message at most once."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from towpath.model.configs import TriggerType
from towpath.storage import correlation
from towpath.storage.buffered_starts import read_held_start_keys
from towpath.storage.correlation import Receiver, Subscription, SubscriptionFilter
from towpath.storage.database import Procedure
from towpath.storage.message_ids import read_accepted_digests, read_queued_digests
from towpath.storage.pending_messages import Message
from towpath.storage.starts import StartSubscription, read_named_starts
from towpath.storage.subscription_keys import build_message_subscription_key, build_process_subscription_key
from towpath.storage.writes import ConditionalWrite


class Lookup(NamedTuple):
    message: Message
    started_before_ms: int | None
    """For a message that is routed after it expired: only instance trees that started earlier can receive it."""
    is_pending: bool


@dataclass(slots=True)
class CorrelationCandidates:
    accepted_digest: str | None
    """The digest that is stored with the message's ID, if that ID is in use."""
    queued_digests: dict[str, str]
    receipts: dict[Receiver, str]
    """The ID of the receiving instance, for each receiver that already has the message."""
    subscribing_process_ids: list[str]
    """The `camunda8` processes that have a catch event for the message in any version."""
    has_several_receivers: bool
    subscription_filters: list[SubscriptionFilter] = field(default_factory=list)
    """One filter for each receiver that does not have the message yet."""
    match: tuple[Subscription, Receiver] | None = None
    """The oldest subscription of the first filter that selects any."""
    starts: Iterable[StartSubscription] = ()
    """This and `held_start_keys` are read only if there is no `match`."""
    held_start_keys: Collection[str] = ()

    def has_received(self, receiver: Receiver) -> bool:
        """Return whether a receipt makes the message unavailable to `receiver`. The SQL has the same condition."""
        return any(
            other.definition_id == receiver.definition_id or not (other.is_per_process or receiver.is_per_process)
            for other in self.receipts
        )

    def require_no_subscription(self, write: ConditionalWrite, message: Message) -> None:
        correlation.require_no_subscriptions(write, self.subscription_filters)
        if message.key is not None and self.subscription_filters:
            # A process that was deployed after the read could have a subscription that no filter covers.
            correlation.require_subscribing_process_count(write, message.name, len(self.subscribing_process_ids))


def build_start_key(message: Message, definition_id: str) -> str | None:
    """Build the key that limits a definition to one live instance for the message's name and correlation key."""
    if message.key is None:
        return None
    return build_process_subscription_key(build_message_subscription_key(message.name, message.key), definition_id)


def read_candidates(lookups: Sequence[Lookup]) -> Procedure[list[CorrelationCandidates]]:
    messages = [lookup.message for lookup in lookups]
    # Routing removes the pending message, stores its ID and adds a receipt. Reading in that order misses none of them.
    queued_digests = yield from read_queued_digests([m.id for m, _, is_pending in lookups if m.id and not is_pending])
    accepted_digests = yield from read_accepted_digests([message.id for message in messages if message.id])
    receipts_by_uid = yield from correlation.read_receipts(item.message.uid for item in lookups if item.is_pending)
    processes = yield from correlation.read_message_processes({message.name for message in messages})

    results = []
    for message, started_before_ms, _ in lookups:
        process_ids = [] if message.key is None else sorted(processes[message.name, "catch"])
        receipts = receipts_by_uid[message.uid]
        has_several_receivers = bool(process_ids or receipts or processes[message.name, "start"])
        accepted_digest = accepted_digests.get(message.id or "")
        result = CorrelationCandidates(accepted_digest, queued_digests, receipts, process_ids, has_several_receivers)
        message_key = build_message_subscription_key(message.name, message.key)
        keys = {Receiver("", False): message_key}
        keys |= {Receiver(id, True): build_process_subscription_key(message_key, id) for id in process_ids}
        result.subscription_filters = [
            SubscriptionFilter(message.uid, started_before_ms, key)
            for receiver, key in keys.items()
            if not result.has_received(receiver)
        ]
        results.append(result)
    yield from _add_matches(messages, results)
    yield from _add_starts([(m, result) for m, result in zip(messages, results, strict=True) if not result.match])
    return results


def read_message_starts(names: Collection[str]) -> Procedure[dict[str, dict[str, StartSubscription]]]:
    """Return the first MESSAGE start of each definition, by message name and definition ID."""
    first_starts: dict[str, dict[str, StartSubscription]] = {name: {} for name in names}
    for name, starts in (yield from read_named_starts(TriggerType.MESSAGE, names)).items():
        for start in starts:
            first_starts[name].setdefault(start.definition_id, start)
    return first_starts


def _add_matches(messages: Sequence[Message], results: Sequence[CorrelationCandidates]) -> Procedure[None]:
    """The router holds a lock for each subscription key, so no two of `messages` have the same one."""
    filters = [filter for result in results for filter in result.subscription_filters]
    subscriptions = yield from correlation.read_oldest_subscriptions(filters)
    for message, result in zip(messages, results, strict=True):
        for _, _, key in result.subscription_filters:
            if subscription := subscriptions.get(key):
                is_per_process = key != build_message_subscription_key(message.name, message.key)
                result.match = subscription, Receiver(subscription.definition_id, is_per_process)
                break


def _add_starts(unmatched: Sequence[tuple[Message, CorrelationCandidates]]) -> Procedure[None]:
    starts_by_name = yield from read_message_starts({message.name for message, _ in unmatched})
    held_start_keys = yield from read_held_start_keys(
        key for message, _ in unmatched for id in starts_by_name[message.name] if (key := build_start_key(message, id))
    )
    for message, result in unmatched:
        result.starts, result.held_start_keys = starts_by_name[message.name].values(), held_start_keys
