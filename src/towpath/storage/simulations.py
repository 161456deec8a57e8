"""Finds and deletes what simulations leave in a database that outlives them."""

from collections.abc import Sequence

from towpath.storage.database import Procedure, query


def find_last_instance_id(prefix: str) -> Procedure[str | None]:
    [(last_id,)] = yield query("get_last_instance_id", pattern=f"{prefix}%")
    return str(last_id) if last_id else None


def find_buffered_message_name() -> Procedure[str | None]:
    """Return the name of any one buffered message."""
    return next((name for (name,) in (yield query("get_any_message_name"))), None)


def delete_all_message_ids() -> Procedure[None]:
    yield query("delete_all_message_ids")


def delete_buffered_messages(accepted_from_ms: int, accepted_until_ms: int) -> Procedure[None]:
    yield query("delete_messages_accepted", from_ms=accepted_from_ms, until_ms=accepted_until_ms)


def delete_start_subscriptions(versions: Sequence[tuple[str, str]]) -> Procedure[None]:
    """Keep messages, signals and timers from starting each (definition ID, version) that is current."""
    yield query("delete_starts_of_versions", versions)
    yield query("delete_inactive_starts_of_versions", versions)
    yield query("delete_start_keys_of_definitions", versions)
