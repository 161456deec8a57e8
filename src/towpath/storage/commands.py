"""Commands: triggers that a commit stores for another instance to apply."""

from collections.abc import Collection
from operator import itemgetter
from typing import NamedTuple

from towpath._util.stored_json import decode_stored, encode_stored
from towpath.core.triggers import SignalReceived, Trigger, decode_trigger
from towpath.storage.database import Procedure, Row, query
from towpath.storage.writes import Check, ConditionalWrite, Precondition

CLAIM_TIMEOUT_MS = 2000
"""How long a command, pending message or timer is reserved for the process that wrote or claimed it."""

_COMMAND_EXISTS = Check("check_commands_exist")


class Command(NamedTuple):
    instance_id: str
    trigger: Trigger
    accepted_ms: int
    transition_count: int
    deletion: ConditionalWrite
    """Deletes the command. It must commit with the step that applies `trigger`."""


def build_command_row(
    instance_id: str, trigger: Trigger, accepted_ms: int, now_ms: int, transition_count: int
) -> tuple[str, Row]:
    due_ms = now_ms + CLAIM_TIMEOUT_MS
    return "insert_commands", (instance_id, accepted_ms, due_ms, transition_count, encode_stored(trigger))


def read_commands(instance_ids: Collection[str], max_bytes: int) -> Procedure[tuple[list[Command], set[str]]]:
    """Return the commands in insertion order, and the IDs of the instances that have more beyond `max_bytes`."""
    rows, truncated_ids = [], set()
    for *row, size in sorted((yield query("load_commands", [(id,) for id in instance_ids])), key=itemgetter(0)):
        if max_bytes <= 0:
            truncated_ids.add(row[1])
        else:
            rows.append(row)
            max_bytes -= size
    large_triggers = {}
    if large_seqs := [(seq,) for seq, *_, trigger, signal_id, _ in rows if trigger is None and not signal_id]:
        large_triggers = {row[0]: row[1] for row in (yield query("load_command_triggers", large_seqs))}
    signal_keys = [(signal_id,) for signal_id in {row[5] for row in rows if row[5]}]
    payloads = {row[0]: decode_stored(row[1]) for row in (yield query("load_signal_payloads", signal_keys))}
    commands = []
    for seq, instance_id, accepted_ms, transition_count, encoded, signal_id, ticket in rows:
        if not (signal_id or (encoded := encoded or large_triggers.get(seq))):
            continue  # Another process has applied the command since the first query.
        deletion = ConditionalWrite([Precondition(_COMMAND_EXISTS, (seq,), 1)], [("delete_commands", (seq,))])
        if signal_id:
            deletion.rows.append(("delete_consumed_signals", (signal_id,)))
        trigger = SignalReceived(ticket, payloads.get(signal_id)) if signal_id else decode_trigger(encoded)
        commands.append(Command(instance_id, trigger, accepted_ms, transition_count, deletion))
    return commands, truncated_ids


def delete_orphaned_signals() -> Procedure[None]:
    """Delete the signal payloads that no command refers to."""
    yield query("delete_orphaned_signals")
