"""Message IDs, each stored with a digest that distinguishes a repeat from another message with the same ID."""

from collections.abc import Collection
from hashlib import blake2b
from typing import Any, NamedTuple

from towpath._util.values import encode_canonical_json
from towpath.core.faults import Refused
from towpath.storage.database import Procedure, query
from towpath.storage.writes import Check, ConditionalWrite, Precondition, Rows

NAME_DIGEST_LENGTH = 16
"""The prefix of a digest that depends on the message name only. Erasure truncates the digest to it."""

_MESSAGE_ID_DIGEST = Check("check_message_ids", is_exclusive=True)


class DuplicateMessage(Refused):
    """The same message was already accepted with this `id`."""

    def __init__(self, message_id: str) -> None:
        super().__init__(f"a message with the id {message_id!r} was already accepted")


class MessageIdConflict(Refused):
    """A different message was already accepted with this `id`, so this message was not accepted."""

    def __init__(self, message_id: str) -> None:
        super().__init__(
            f"the id {message_id!r} was already used for a message with a different name, target or payload; "
            "send this message with a new id"
        )


class MessageIdentity(NamedTuple):
    id: str
    digest: str

    def build_rejection(self, stored_digest: str) -> Refused:
        """Build the error for an ID in use. `stored_digest` is a prefix after erasure, and empty from 0.1.0."""
        return DuplicateMessage(self.id) if self.digest.startswith(stored_digest) else MessageIdConflict(self.id)


def build_identity(message_id: str | None, name: str, target: Any, payload: Any) -> MessageIdentity | None:
    """`target` is any JSON value that says where the message is sent."""
    if message_id is None:
        return None
    name_digest = blake2b(name.encode(), digest_size=NAME_DIGEST_LENGTH // 2).hexdigest()
    content_digest = blake2b(encode_canonical_json((message_id, target, payload)), digest_size=16).hexdigest()
    return MessageIdentity(message_id, name_digest + content_digest)


def reserve_message_id(write: ConditionalWrite, identity: MessageIdentity, accepted_ms: int) -> None:
    write.preconditions.append(Precondition(_MESSAGE_ID_DIGEST, (identity.id,), None))
    write.rows.append(("insert_message_ids", (*identity, accepted_ms)))


def build_recipient_rows(message_id: str | None, instance_id: str) -> Rows:
    """Link the ID to an instance that receives the payload, so that erasing the instance finds the digest."""
    return [("insert_message_id_recipients", (instance_id, message_id))] if message_id else []


def read_accepted_digests(message_ids: Collection[str]) -> Procedure[dict[str, str]]:
    return {id: str(digest) for id, digest in (yield query(_MESSAGE_ID_DIGEST.query, [(id,) for id in message_ids]))}


def read_queued_digests(message_ids: Collection[str]) -> Procedure[dict[str, str]]:
    """Return the digests of messages that an application's transaction has committed and no worker has routed."""
    return {id: str(digest) for id, digest in (yield query("list_queued_message_ids", [(id,) for id in message_ids]))}


def detect_id_conflict(identity: MessageIdentity) -> Procedure[bool]:
    """Return whether a different message has the ID. Routing moves IDs from queued to accepted, so order matters."""
    queued_digests = yield from read_queued_digests([identity.id])
    digests = queued_digests | (yield from read_accepted_digests([identity.id]))
    return not identity.digest.startswith(digests.get(identity.id, ""))
