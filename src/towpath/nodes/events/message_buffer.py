"""The per-instance message buffer: messages sent to one instance are stored in it until a subscription opens."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from towpath._util.values import encode_json
from towpath.core.faults import Refused
from towpath.core.handlers import HandlerState
from towpath.core.step import Step
from towpath.core.tokens import Token, WaitKind
from towpath.core.triggers import MessageReceived, Trigger, TriggerTarget, reject_if_ended


class _Buffer(NamedTuple):
    size_bytes: int
    ranges: dict[str, list[int]]
    """For each message name, the sequence numbers of its oldest buffered message and of the next one."""


class _Message(NamedTuple):
    payload: Any
    instance_version: int
    """Orders messages that have different names."""


_BUFFER = HandlerState("mail", _Buffer)
_MESSAGE = HandlerState("mail/{}/{}", _Message)
"""By sequence number and message name."""


class SendToInstance(Trigger):
    name: str
    payload: Any = None
    delivered: bool = False
    """The step sets it to tell the caller whether a subscription received the message."""

    def apply(self, step: TriggerTarget) -> None:
        reject_if_ended(step.instance)
        instance = step.instance
        for token in filter_message_subscriptions(instance.tokens.values()):
            if token.wait and token.wait.name == self.name:
                self.delivered = True
                step.deliver_trigger(token, MessageReceived(token.ticket, self.payload))
                return
        self.delivered = False
        size_bytes, ranges = _BUFFER.find(instance) or _Buffer(0, {})
        size_bytes += _measure_message(self.name, self.payload)
        if size_bytes > (limit := step.limits.value_bytes):
            raise Refused(f"the messages buffered for instance {instance.id!r} would pass the limit of {limit:,} bytes")
        oldest_number, next_number = ranges.get(self.name, (0, 0))
        _MESSAGE.set(step, _Message(self.payload, instance.version), next_number, self.name)
        _BUFFER.set(step, _Buffer(size_bytes, ranges | {self.name: [oldest_number, next_number + 1]}))


class _DeliverBufferedMessage(Trigger):
    ticket: str
    name: str

    def apply(self, step: TriggerTarget) -> None:
        size_bytes, ranges = _BUFFER.get(step.instance)
        oldest_number, next_number = ranges[self.name]
        payload = _MESSAGE.get(step.instance, oldest_number, self.name).payload
        ranges = ranges | {self.name: [oldest_number + 1, next_number]}
        if oldest_number + 1 == next_number:
            del ranges[self.name]
        _MESSAGE.set(step, None, oldest_number, self.name)
        _BUFFER.set(step, _Buffer(size_bytes - _measure_message(self.name, payload), ranges) if ranges else None)
        MessageReceived(self.ticket, payload).apply(step)


def find_buffered_message_trigger(step: Step) -> Trigger | None:
    """Return a trigger that delivers the oldest buffered message that matches a subscription in `step.changes`."""
    if not (buffer := _BUFFER.find(step.instance)):
        return None
    deliveries = (
        _DeliverBufferedMessage(token.ticket, token.wait.name)
        for token in filter_message_subscriptions(step.changes.added_tokens.values())
        if token.wait and token.wait.name in buffer.ranges
    )

    def get_arrival_version(delivery: _DeliverBufferedMessage) -> int:
        oldest_number, _ = buffer.ranges[delivery.name]
        return _MESSAGE.get(step.instance, oldest_number, delivery.name).instance_version

    return min(deliveries, key=get_arrival_version, default=None)


def filter_message_subscriptions(tokens: Iterable[Token]) -> Iterable[Token]:
    return (token for token in tokens if token.wait and token.wait.kind is WaitKind.MESSAGE)


def _measure_message(name: str, payload: Any) -> int:
    return len(name) + len(encode_json(payload))
