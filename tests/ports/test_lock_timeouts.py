import asyncio
from collections import defaultdict
from types import SimpleNamespace

import pytest

import towpath as tp
from tests.support.builder_driver import EngineHarness
from tests.support.flows import build_event, build_parallel, build_sequence, build_task


class LocalLockAdapter:
    """A `DistributedLockAdapter` with no timeout of its own."""

    def __init__(self):
        self._locks = defaultdict(asyncio.Lock)

    async def acquire(self, instance_id):
        await self._locks[instance_id].acquire()

        async def release():
            self._locks[instance_id].release()

        return SimpleNamespace(renew_interval_ms=60_000, release=release)


@pytest.mark.parametrize(
    "build_lock",
    [
        lambda: tp.InProcessInstanceLock(nested_timeout_ms=50),
        lambda: tp.DistributedInstanceLock(LocalLockAdapter(), nested_timeout_ms=50),
    ],
)
async def test_deadlock_between_two_engines_ends_with_an_error(build_lock):
    definition = build_parallel(a=build_task(), paid=build_event("MESSAGE", messageName="paid"))
    harnesses = [await EngineHarness(definition, in_process_lock=build_lock()).begin() for _ in range(2)]
    both_locked, errors = asyncio.Barrier(2), []

    async def trigger_peer(harness, peer):
        async def on_save(_):
            del harness.on["save"]
            await both_locked.wait()
            try:
                await peer.engine.on_message_received(*await peer.get_trigger_target("paid"))
            except tp.StoreError as error:
                errors.append(str(error))

        harness.on["save"] = on_save
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))

    await asyncio.gather(trigger_peer(*harnesses), trigger_peer(*reversed(harnesses)))
    assert errors and all("deadlock" in error for error in errors)
    assert [(await harness.instance()).state for harness in harnesses].count("WAITING") == len(errors)


async def test_wait_for_a_lock_times_out_and_leaves_the_lock_usable():
    lock = tp.InProcessInstanceLock(acquire_timeout_ms=10)
    harness = await EngineHarness(build_sequence(a=build_task()), in_process_lock=lock).begin()
    release = asyncio.Event()
    holder = asyncio.create_task(lock.with_lock(harness.id, release.wait))
    await asyncio.sleep(0)
    with pytest.raises(tp.StoreError, match="still locked after 10 ms"):
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    release.set()
    await holder
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert ((await harness.instance()).state, lock.held_count) == ("SUCCEEDED", 0)
