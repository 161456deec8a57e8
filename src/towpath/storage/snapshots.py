"""Encodes the state of an instance.

A small state is written as a full snapshot at each commit. A large one is written as one full snapshot followed by
patches, which hold only what a commit changed, and as a new snapshot once the patches exceed the old one in size. The
amortized cost of a step therefore does not grow with the state.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from towpath._util.stored_json import build_stored_decoder, encode_stored
from towpath.core.changes import Changes
from towpath.core.instance import Instance, Origin, WorkflowError, WorkflowState
from towpath.core.tokens import Scope, Token

MAX_INLINE_BYTES = 3000


class Snapshot(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A full state or a patch. It is stored as an array, so add fields only at the end of `LabeledSnapshot`."""

    context: dict[str, Any]
    context_bytes: int
    tokens: list[Token]
    timers_armed: int = 0
    scopes: list[Scope] = []
    notes: dict[str, Any] = {}
    error: WorkflowError | None = None
    removed_tickets: list[str] = []
    removed_scope_ids: list[str] = []


class LabeledSnapshot(Snapshot):
    """An array stores even its defaults, so only a state that has labels, or a patch that changes them, is one."""

    labels: dict[str, str] | None = None


_decode_snapshot = build_stored_decoder(LabeledSnapshot)
decode_origin = msgspec.json.Decoder(Origin).decode


def encode_snapshot(instance: Instance) -> bytes:
    tokens, scopes = [*instance.tokens.values()], [*instance.scopes.values()]
    snapshot = Snapshot(
        instance.context, instance.context_bytes, tokens, instance.timers_armed, scopes, instance.notes, instance.error
    )
    return encode_stored(_add_labels(snapshot, instance) if instance.labels else snapshot)


def encode_patch(changes: Changes) -> bytes:
    instance = changes.instance
    patch = Snapshot(
        {name: instance.context[name] for name in changes.variables},
        instance.context_bytes,
        [*changes.added_tokens.values()],
        instance.timers_armed,
        [instance.scopes[id] for id in changes.scopes if id in instance.scopes],
        {key: instance.notes.get(key) for key in changes.notes},
        instance.error,
        [ticket for ticket in changes.removed_tokens if ticket not in changes.added_tokens],
        [id for id in changes.scopes if id not in instance.scopes],
    )
    return encode_stored(_add_labels(patch, instance) if changes.labels else patch)


def _add_labels(snapshot: Snapshot, instance: Instance) -> LabeledSnapshot:
    return LabeledSnapshot(**msgspec.structs.asdict(snapshot), labels=instance.labels)


def decode_instance(id: str, version: int, state: str, origin: bytes, parts: Iterable[bytes]) -> Instance:
    instance = Instance(id, decode_origin(origin))
    instance.version, instance.state = version, WorkflowState(state)
    tokens: dict[str, Token] = {}
    scopes: dict[str, Scope] = {}
    for part in map(_decode_snapshot, parts):
        instance.context.update(part.context)
        instance.notes.update(part.notes)
        instance.context_bytes, instance.timers_armed = part.context_bytes, part.timers_armed
        instance.error = part.error
        if part.labels is not None:
            instance.labels = part.labels
        for ticket in part.removed_tickets:
            del tokens[ticket]
        for scope_id in part.removed_scope_ids:
            scopes.pop(scope_id, None)
        for token in part.tokens:
            tokens[token.ticket] = token
        for scope in part.scopes:
            scopes[scope.id] = scope
    if instance.notes:  # A patch stores a deleted entry as None.
        instance.notes = {key: value for key, value in instance.notes.items() if value is not None}
    instance.restore(scopes.values(), tokens.values())
    return instance
