"""Tests for your own adapters: subclass a contract as `Test...`, and give it a `create` method.

Each test is a plain method that runs an event loop of its own, so pytest needs no plugin. IDs are unique to each test,
so the database need not be empty; the tests leave their rows in it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from towpath._util.time import Slot, format_instant
from towpath.core.history import ActivityLogEntry, ActivityLogEntryType
from towpath.core.instance import WorkflowError, WorkflowState
from towpath.core.tokens import Token, Wait, WaitKind
from towpath.core.view import WorkflowInstance
from towpath.ports.protocols import ActivityLogStorage, InstanceLock, StateStorage, VersionConflictError

_PAGE_SIZE = 2


class _Contract[Adapter]:
    timeout_s: float = 30
    """A test that takes longer fails."""

    def create(self) -> Adapter | Awaitable[Adapter]:
        """Return the adapter for one test. This is called inside the test's event loop, and may be async."""
        raise NotImplementedError(f"{type(self).__name__} needs a `create` method that returns the adapter to test")

    async def close(self, adapter: Adapter) -> None:
        """Release `adapter`. This is called after each test, even one that failed."""


def _as_sync_test(check: Callable[[Any, Any], Awaitable[None]]) -> Callable[[Any], None]:
    async def run(contract: _Contract[Any]) -> None:
        created = contract.create()
        adapter = await created if isawaitable(created) else created
        try:
            await asyncio.wait_for(check(contract, adapter), contract.timeout_s)
        except TimeoutError as error:
            raise AssertionError(f"{check.__name__} timed out; it may take {contract.timeout_s} seconds") from error
        finally:
            await contract.close(adapter)

    # No functools.wraps: pytest would read the wrapped signature and look for a fixture.
    def test(self: _Contract[Any]) -> None:
        asyncio.run(run(self))

    test.__name__ = check.__name__
    return test


def _assert_equal(actual: object, expected: object, rule: str) -> None:
    if actual != expected:
        raise AssertionError(f"{rule}\nexpected: {expected!r}\nfound:    {actual!r}")


async def _capture_error(call: Awaitable[object]) -> Exception | None:
    try:
        await call
    except Exception as error:
        return error
    return None


def _build_edge_case_values() -> dict[str, Any]:
    return {"text": "ü 🚣 '\"; -- %s\n", "large": 2**53 - 1, "fraction": 0.1, "none": None, "a.b": {"list": [True, {}]}}


def _generate_id() -> str:
    return f"contract-{uuid4().hex}"


def _build_instance(instance_id: str, **changes: Any) -> WorkflowInstance:
    token = Token(
        "t", "pay", "ticket", Wait(WaitKind.JOB, "pay"), boundary_tickets=("w",), timer=Slot(2**41 + 1, 2**41)
    )
    instance = WorkflowInstance(
        id=instance_id,
        definition_id="contract",
        state=WorkflowState.WAITING,
        context=_build_edge_case_values(),
        tokens={token.id: token},
        version=1,
        engine_data={"opaque": [1, None]},
        external_data={token.id: {"job": 7}},
        definition_version="v1",
        created_ms=2**41,
        requester="requester",
        beneficiary="beneficiary",
        parent_id="parent",
    )
    return replace(instance, **changes)


async def _store_instance(storage: StateStorage, **changes: Any) -> str:
    await storage.create(_build_instance(instance_id := _generate_id(), **changes))
    return instance_id


async def _read_page(
    storage: StateStorage, state: WorkflowState, cursor: str | None, listed_ids: list[str]
) -> str | None:
    page = await storage.list_instance_ids_by_state(state, cursor=cursor, limit=_PAGE_SIZE)
    _assert_equal(page.ids[_PAGE_SIZE:], [], "a page holds no more than `limit` ids")
    _assert_equal(set(page.ids).intersection(listed_ids), set(), "no id comes on two pages")
    listed_ids += page.ids
    return page.next_cursor


async def _list_ids(storage: StateStorage, state: WorkflowState, candidate_ids: list[str]) -> list[str]:
    listed_ids: list[str] = []
    cursor = await _read_page(storage, state, None, listed_ids)
    while cursor is not None:
        cursor = await _read_page(storage, state, cursor, listed_ids)
    return sorted(instance_id for instance_id in listed_ids if instance_id in candidate_ids)


class StateStorageContract(_Contract[StateStorage]):
    """The tests that a `StateStorage` must pass."""

    @_as_sync_test
    async def test_an_unknown_id_loads_as_none(self, storage: StateStorage) -> None:
        _assert_equal(await storage.load(_generate_id()), None, "load returns None for an unknown id")

    @_as_sync_test
    async def test_create_keeps_every_field(self, storage: StateStorage) -> None:
        id = await _store_instance(storage, version=3)
        _assert_equal(
            await storage.load(id),
            _build_instance(id, version=3),
            "create stores every field, and the version as it is",
        )

    @_as_sync_test
    async def test_create_refuses_an_id_that_exists(self, storage: StateStorage) -> None:
        id = await _store_instance(storage)
        _assert_equal(
            await _capture_error(storage.create(_build_instance(id, context={}))) is None,
            False,
            "a second create raises",
        )
        _assert_equal(await storage.load(id), _build_instance(id), "a rejected create changes nothing")

    @_as_sync_test
    async def test_save_refuses_an_unknown_id(self, storage: StateStorage) -> None:
        id = _generate_id()
        _assert_equal(
            await _capture_error(storage.save(_build_instance(id))) is None, False, "save raises for an unknown id"
        )
        _assert_equal(await storage.load(id), None, "a rejected save stores nothing")

    @_as_sync_test
    async def test_save_stores_the_next_version(self, storage: StateStorage) -> None:
        id = await _store_instance(storage)
        failed = _build_instance(id, state=WorkflowState.FAILED, error=WorkflowError("CODE", "why", "pay"), tokens={})
        failed.context, failed.engine_data, failed.external_data = {"new": 1}, {"new": 2}, {}
        expected = replace(failed, version=2)
        await storage.save(failed)
        _assert_equal(await storage.load(id), expected, "save replaces the instance, with version + 1")

    @_as_sync_test
    async def test_save_refuses_any_other_version(self, storage: StateStorage) -> None:
        id = await _store_instance(storage, version=2)
        for version in (1, 3):
            error = await _capture_error(storage.save(_build_instance(id, version=version, context={})))
            _assert_equal(
                isinstance(error, VersionConflictError), True, f"save raises VersionConflictError, not {error!r}"
            )
        _assert_equal(await storage.load(id), _build_instance(id, version=2), "a rejected save changes nothing")

    @_as_sync_test
    async def test_one_of_several_simultaneous_saves_wins(self, storage: StateStorage) -> None:
        id = await _store_instance(storage)
        errors = await asyncio.gather(
            *(_capture_error(storage.save(_build_instance(id, context={"n": n}))) for n in range(8))
        )
        conflicts = sum(isinstance(error, VersionConflictError) for error in errors)
        _assert_equal(
            (errors.count(None), conflicts), (1, 7), "of eight saves of one version, one wins and seven conflict"
        )
        winner = _build_instance(id, context={"n": errors.index(None)}, version=2)
        _assert_equal(await storage.load(id), winner, "the save that returned is the one stored")

    @_as_sync_test
    async def test_nothing_is_shared_with_callers(self, storage: StateStorage) -> None:
        argument = _build_instance(id := _generate_id())
        for version, write in enumerate((storage.create, storage.save), 1):
            await write(argument)
            for copy in filter(None, (argument, await storage.load(id))):
                copy.context["a.b"]["list"].clear()
                copy.tokens["t"].ticket = "changed"
            _assert_equal(
                await storage.load(id),
                _build_instance(id, version=version),
                "changing an object changes nothing stored",
            )
            argument = _build_instance(id)

    @_as_sync_test
    async def test_a_loaded_instance_is_unaffected_by_later_saves(self, storage: StateStorage) -> None:
        loaded = await storage.load(id := await _store_instance(storage))
        await storage.save(_build_instance(id, context={}))
        _assert_equal(loaded, _build_instance(id), "a save leaves what was loaded before unchanged")

    @_as_sync_test
    async def test_pages_list_the_instances_of_one_state(self, storage: StateStorage) -> None:
        ids = [await _store_instance(storage) for _ in range(7)]
        await storage.save(_build_instance(ids[3], state=WorkflowState.SUCCEEDED))
        waiting = sorted(ids[:3] + ids[4:])
        _assert_equal(
            await _list_ids(storage, WorkflowState.WAITING, ids), waiting, "the pages list each WAITING id once"
        )
        _assert_equal(
            await _list_ids(storage, WorkflowState.SUCCEEDED, ids), [ids[3]], "a save moves an id to its new state"
        )

    @_as_sync_test
    async def test_paging_skips_nothing_while_instances_end(self, storage: StateStorage) -> None:
        remaining = {await _store_instance(storage) for _ in range(7)}
        listed_ids: list[str] = []
        cursor = None
        while True:
            cursor = await _read_page(storage, WorkflowState.WAITING, cursor, listed_ids)
            for id in remaining.intersection(listed_ids):
                await storage.save(_build_instance(id, state=WorkflowState.SUCCEEDED))
                remaining.remove(id)
            if cursor is None:
                break
        _assert_equal(remaining, set(), "no id is skipped when those before it leave the state: an offset is no cursor")


def _build_entry(instance_id: str, number: int) -> ActivityLogEntry:
    """All entries have the same timestamp, as the entries of one step do."""
    id, timestamp = f"{instance_id}:{number}", format_instant(2**41)
    if number % 2:
        return ActivityLogEntry(id, instance_id, ActivityLogEntryType.INSTANCE_CANCELLED, timestamp)
    return ActivityLogEntry(
        id, instance_id, ActivityLogEntryType.FAULT, timestamp, "t", "pay", _build_edge_case_values()
    )


class ActivityLogStorageContract(_Contract[ActivityLogStorage]):
    """The tests that an `ActivityLogStorage` must pass."""

    @_as_sync_test
    async def test_an_unknown_instance_has_no_entries(self, log: ActivityLogStorage) -> None:
        _assert_equal([*await log.list_for_instance(_generate_id())], [], "an unknown instance has an empty log")

    @_as_sync_test
    async def test_each_instance_lists_its_entries_in_the_order_appended(self, log: ActivityLogStorage) -> None:
        ids, numbers = [id := _generate_id(), f"{id}-2"], [2, 10, 1, 9]
        for number in numbers:
            for id in ids:
                await log.append(_build_entry(id, number))
        for id in ids:
            expected = [_build_entry(id, number) for number in numbers]
            _assert_equal(
                [*await log.list_for_instance(id)], expected, "entries are returned intact, in the order appended"
            )

    @_as_sync_test
    async def test_simultaneous_appends_are_all_kept(self, log: ActivityLogStorage) -> None:
        id = _generate_id()
        entries = [_build_entry(id, number) for number in range(8)]
        await asyncio.gather(*map(log.append, entries))
        _assert_equal(sorted(await log.list_for_instance(id), key=lambda entry: entry.id), entries, "no append is lost")

    @_as_sync_test
    async def test_a_list_is_unaffected_by_later_appends(self, log: ActivityLogStorage) -> None:
        await log.append(_build_entry(id := _generate_id(), 0))
        listed = await log.list_for_instance(id)
        await log.append(_build_entry(id, 1))
        _assert_equal([*listed], [_build_entry(id, 0)], "an append leaves what was listed before unchanged")


async def _return_42() -> int:
    return 42


class InstanceLockContract(_Contract[InstanceLock]):
    """The tests that an `InstanceLock` must pass. Wrap a `DistributedLockAdapter` in `DistributedInstanceLock`."""

    @_as_sync_test
    async def test_the_result_of_the_work_is_returned(self, lock: InstanceLock) -> None:
        _assert_equal(await lock.with_lock(_generate_id(), _return_42), 42, "with_lock returns what the work returns")

    @_as_sync_test
    async def test_work_on_one_instance_never_overlaps(self, lock: InstanceLock) -> None:
        id, events = _generate_id(), list[str]()

        async def work() -> None:
            events.append("in")
            await asyncio.sleep(0.02)
            events.append("out")

        await asyncio.gather(*(lock.with_lock(id, work) for _ in range(4)))
        _assert_equal(events, ["in", "out"] * 4, "work on one instance runs one at a time")

    @_as_sync_test
    async def test_instances_do_not_block_each_other(self, lock: InstanceLock) -> None:
        inner = partial(lock.with_lock, _generate_id(), _return_42)
        _assert_equal(await lock.with_lock(_generate_id(), inner), 42, "another instance can be locked meanwhile")

    @_as_sync_test
    async def test_work_that_raises_releases_the_lock(self, lock: InstanceLock) -> None:
        id, error = _generate_id(), RuntimeError("the work failed")

        async def fail() -> None:
            raise error

        _assert_equal(await _capture_error(lock.with_lock(id, fail)), error, "the work's own error reaches the caller")
        _assert_equal(await lock.with_lock(id, _return_42), 42, "the lock is free after an error")

    @_as_sync_test
    async def test_cancelled_callers_release_the_lock(self, lock: InstanceLock) -> None:
        id, is_held = _generate_id(), asyncio.Event()

        async def hold() -> None:
            is_held.set()
            await asyncio.Event().wait()

        holder = asyncio.create_task(lock.with_lock(id, hold))
        await is_held.wait()
        waiter = asyncio.create_task(lock.with_lock(id, _return_42))
        await asyncio.sleep(0.05)
        for task in (waiter, holder):
            task.cancel()
            await asyncio.wait([task])
        _assert_equal(await lock.with_lock(id, _return_42), 42, "the lock is free after a cancellation")
