"""Requests to apply a trigger to an instance, and the trigger that creates one."""

import os
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, ClassVar

from msgspec import Struct

from towpath._util.labels import normalize_start_labels
from towpath._util.values import encode_canonical_json, to_variables
from towpath.core.changes import Changes
from towpath.core.instance import Origin
from towpath.core.plan import Plan
from towpath.core.triggers import Start, Trigger
from towpath.storage.writes import CommitCondition

caller_trace: ContextVar[tuple[str | None, str | None]] = ContextVar("towpath_caller_trace", default=(None, None))
"""The `traceparent` and `tracestate` of the traced call in progress, which the instances that it starts inherit."""


class Request(Struct, eq=False):
    """If `trigger` is None, the request only makes the instance apply its stored commands and due timers."""

    instance_id: str
    trigger: Trigger | None
    at_ms: int = 0
    """When the request was accepted. Triggers and timers are applied in the order of this time."""
    condition: CommitCondition | None = None
    """The step commits only if these preconditions hold, and these rows are written with it."""
    transition_count: int = 0
    rejection: Exception | None = None
    retry_count: int = 0

    from_store: ClassVar[bool] = False
    """Whether the request was read from a stored command."""

    def finish(self, error: Exception | None, changes: Changes | None) -> None:
        """Called once after the commit, with the rejection or failure, if any, and the changes of the whole batch."""


def create_instance_id(now_ms: int) -> str:
    """IDs are ordered by time, which keeps the rows of running instances on few pages."""
    return f"{now_ms:012x}{os.urandom(10).hex()}"


def to_start_variables(plan: Plan, context: Any) -> dict[str, Any]:
    """Convert `context` to JSON. It can have the sets, bytes and non-string keys that the plan's input declares."""
    return to_variables(context, plan.execution_config.limits, annotation=plan.input.annotation if plan.input else Any)


def create_start_trigger(
    plan: Plan,
    definition_version: str,
    context: dict[str, Any],
    now_ms: int,
    at: str | None = None,
    requester: str | None = None,
    beneficiary: str | None = None,
    labels: object = None,
    *,
    runs_model: bool = True,
    defers_input: bool = False,
) -> Start:
    """Return the trigger that creates an instance. Raises `InvalidInput` if `context` does not match the plan's input.

    Without `runs_model`, only the schema applies. With `defers_input`, the START node checks the input instead.
    """
    contract = None if defers_input else plan.input
    if contract:
        context = contract.convert(context)
    definition_id, node_id = plan.definition.id, plan.resolve_start_node_id(at)
    arguments = encode_canonical_json((definition_id, node_id, context, requester, beneficiary))
    if normalized_labels := None if labels is None else normalize_start_labels(labels):
        arguments += encode_canonical_json(normalized_labels)
    digest = "" if defers_input and plan.input else blake2b(arguments, digest_size=12).hexdigest()
    # This follows the digest, because a default factory can return another value when the start is repeated.
    if contract and runs_model:
        context = contract.apply_model(context)
    traceparent, tracestate = caller_trace.get()
    origin = Origin(
        definition_id,
        definition_version,
        node_id,
        create_seed() if (create_seed := plan.execution_config.create_seed) else os.urandom(16).hex(),
        now_ms,
        digest,
        requester,
        beneficiary,
        traceparent=traceparent,
        tracestate=tracestate,
    )
    return Start(origin, context, False, False, None, normalized_labels)
