"""Forwards a call for which this process lacks a capability to a live process that has it, through a database row.

The step's commit also stores the response, and the caller deletes the row to read it. So a call that times out was not
applied, and never will be.
"""

import asyncio
import os
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import msgspec

from towpath._util.concurrency import BatchLoader
from towpath._util.errors import NotFound, StoreError
from towpath._util.logs import log
from towpath._util.stored_json import build_stored_decoder, encode_stored
from towpath._util.values import encode_json
from towpath.core.faults import Refused
from towpath.core.plan import MissingCapability
from towpath.core.triggers import (
    Cancel,
    MessageReceived,
    RetryIncidents,
    SetLabels,
    SetVariables,
    Start,
    Submit,
    TaskCompleted,
    TaskEscalated,
    TaskFailed,
)
from towpath.engine.group_commit import GroupCommit
from towpath.engine.requests import Request
from towpath.nodes.activities.user_task import Act
from towpath.nodes.activities.wait import ExpireExternal, ResumeExternal
from towpath.nodes.events.message_buffer import SendToInstance
from towpath.services.cluster.delegation import Delegation
from towpath.storage import deferrals
from towpath.storage.database import Database, write_with_retry
from towpath.storage.deferrals import (
    FORWARD_TIMEOUT_MS,
    FORWARDED_CALL_UNANSWERED,
    ForwardedCall,
)
from towpath.storage.instances import read_version_tokens
from towpath.storage.pending_messages import PENDING_MESSAGE_EXISTS
from towpath.storage.writes import ConditionalWrite, Precondition, Rows

_POLL_INTERVAL_S = 0.02
_REMEDY = "register it here (on the command line, name your app), or start a worker that has it"

_ForwardedTrigger = (
    Start | Cancel | SetVariables | RetryIncidents | Submit | SendToInstance | MessageReceived
    | Act | ResumeExternal | ExpireExternal | TaskCompleted | TaskFailed | TaskEscalated | SetLabels
)  # fmt: skip
_decode_trigger = build_stored_decoder(_ForwardedTrigger)


class _Call(msgspec.Struct):
    instance_id: str
    trigger: bytes
    at_ms: int
    transition_count: int
    preconditions: list[Precondition]
    rows: list[tuple[str, tuple[Any, ...]]]


class _Response(msgspec.Struct, omit_defaults=True):
    rejection_classes: list[str] = []
    """The names of a rejection's class and its bases. Empty if the call was applied."""
    message: str = ""
    attributes: dict[str, Any] = {}
    is_delivered: bool = False
    """The outcome of `SendToInstance`."""


class _ForwardedCallCondition:
    """The caller's own condition, and the response. The engine reads `rows` after the step has been applied."""

    def __init__(self, call_id: str, call: _Call, trigger: _ForwardedTrigger) -> None:
        self._call_id, self._call, self._trigger = call_id, call, trigger
        self.preconditions = [Precondition(FORWARDED_CALL_UNANSWERED, (call_id,), 1)]
        self.preconditions += call.preconditions

    @property
    def rows(self) -> Rows:
        response = _Response(is_delivered=isinstance(self._trigger, SendToInstance) and self._trigger.delivered)
        return [*self._call.rows, deferrals.build_response_row(self._call_id, encode_json(response))]


class CallForwarder:
    def __init__(self, database: Database, writer: GroupCommit, delegation: Delegation) -> None:
        self._database, self._writer, self._delegation = database, writer, delegation
        self._inserts: BatchLoader[ForwardedCall, None] = BatchLoader(self._insert_calls)
        self._polls: BatchLoader[str, bool] = BatchLoader(self._poll_calls)
        self._deletes: BatchLoader[str, bytes | StoreError | None] = BatchLoader(self._delete_calls)

    async def forward_call(self, request: Request, error: MissingCapability) -> None:
        """Return once another process has committed the step. Raise its rejection, or else `MissingCapability`."""
        trigger, condition = request.trigger, request.condition or ConditionalWrite([], [])
        # A pending message is deferred instead, since it has no caller to wait for it.
        if not isinstance(condition, ConditionalWrite) or any(
            precondition.check is PENDING_MESSAGE_EXISTS for precondition in condition.preconditions
        ):
            raise error
        if type(trigger) not in _ForwardedTrigger.__args__:
            raise error.with_remedy(f"a {type(trigger).__name__} cannot be forwarded, so use a process that has it")
        if not await self._delegation.has_capable_process(error.required):
            raise error.with_remedy(f"no live worker can step the instance, so {_REMEDY}")
        rows = [(name, tuple(row)) for name, row in condition.rows]
        call = _Call(
            request.instance_id,
            encode_stored(trigger),
            request.at_ms,
            request.transition_count,
            condition.preconditions,
            rows,
        )
        stored_response = await self._exchange_call(msgspec.msgpack.encode(call), error.required)
        if stored_response is None:
            raise error.with_remedy(f"no worker applied the call within {FORWARD_TIMEOUT_MS} ms, so {_REMEDY}")
        response = msgspec.json.decode(stored_response, type=_Response)
        if response.rejection_classes:
            raise _decode_rejection(response)
        if isinstance(trigger, SendToInstance):
            trigger.delivered = response.is_delivered

    async def wait_for_instances(self, instance_ids: Collection[str]) -> None:
        """After a trigger's start was deferred, give a capable process time to create the instances."""
        error = self._delegation.last_error
        if error and error.instance_id in instance_ids and await self._delegation.has_capable_process(error.required):
            for _ in range(round(FORWARD_TIMEOUT_MS / 1000 / _POLL_INTERVAL_S)):
                if len(await self._database.read(read_version_tokens(instance_ids))) == len(instance_ids):
                    return
                await asyncio.sleep(_POLL_INTERVAL_S)

    async def apply_calls(self, requirement_set_id: str, limit: int) -> None:
        procedure = deferrals.claim_forwarded_calls(requirement_set_id, self._database.now_ms(), limit)
        calls = await self._database.write(procedure)
        responses = await asyncio.gather(*(self._apply_call(id, call) for id, call in calls.items()))
        if rejections := {id: response for id, response in zip(calls, responses, strict=True) if response}:
            await write_with_retry(self._database, partial(deferrals.store_responses, rejections))

    async def _apply_call(self, call_id: str, stored_call: bytes) -> bytes | None:
        """Return the response of a rejected call, since no commit stores it."""
        try:
            call = msgspec.msgpack.decode(stored_call, type=_Call)
            trigger = _decode_trigger(call.trigger)
            condition = _ForwardedCallCondition(call_id, call, trigger)
            await self._writer.call(call.instance_id, trigger, condition, call.at_ms, call.transition_count)
        except (Refused, NotFound) as rejection:
            return encode_json(_encode_rejection(rejection))
        except Exception as error:
            log.error("cannot apply a call that another process forwarded: %s", error)
        return None

    async def _exchange_call(self, call: bytes, required: frozenset[str]) -> bytes | None:
        """Return the response, or None after a timeout."""
        loop = asyncio.get_running_loop()
        call_id, deadline_s = os.urandom(12).hex(), loop.time() + FORWARD_TIMEOUT_MS / 1000
        await self._inserts.load(ForwardedCall(call_id, required, call))
        while loop.time() < deadline_s and not await self._polls.load(call_id):
            await asyncio.sleep(_POLL_INTERVAL_S)
        if isinstance(response := await self._deletes.load(call_id), StoreError):
            raise response
        return response

    async def _insert_calls(self, calls: Sequence[ForwardedCall]) -> list[None]:
        now_ms = self._database.now_ms()
        await write_with_retry(self._database, partial(deferrals.insert_forwarded_calls, calls, now_ms))
        self._database.notify_workers()
        return [None] * len(calls)

    async def _poll_calls(self, call_ids: Sequence[str]) -> list[bool]:
        answered_ids = await self._database.read(deferrals.select_answered_calls(call_ids))
        return [id in answered_ids for id in call_ids]

    async def _delete_calls(self, call_ids: Sequence[str]) -> list[bytes | StoreError | None]:
        responses = await write_with_retry(self._database, partial(deferrals.delete_forwarded_calls, call_ids))
        expired = StoreError("this process stalled during a forwarded call, which may or may not have happened")
        return [responses.get(id, expired) for id in call_ids]


def _encode_rejection(rejection: Exception) -> _Response:
    return _Response([error_class.__name__ for error_class in type(rejection).__mro__], str(rejection), vars(rejection))


def _decode_rejection(response: _Response) -> Exception:
    """Use the most specific of its classes that this process has. Their constructors differ, so none is called."""
    classes: list[type[Exception]] = [Refused, NotFound]
    for known_class in classes:
        classes += known_class.__subclasses__()
    classes_by_name = {
        error_class.__name__: error_class for error_class in classes if error_class.__module__.startswith("towpath.")
    }
    rejection_class = next(classes_by_name[name] for name in response.rejection_classes if name in classes_by_name)
    rejection = rejection_class.__new__(rejection_class, response.message)
    vars(rejection).update(response.attributes)
    return rejection
