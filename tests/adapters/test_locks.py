import asyncio

import pytest

import towpath as tp
from tests.support.flows import wait_until
from towpath.testing import InstanceLockContract


class TestInProcessLock(InstanceLockContract):
    create = tp.InProcessInstanceLock

    async def close(self, lock):
        assert lock.held_count == 0


class RecordingLease:
    renew_interval_ms = 1

    def __init__(self, *failing_calls):
        self.calls, self.failing_calls = [], failing_calls

    async def record_call(self, call):
        self.calls.append(call)
        if call in self.failing_calls:
            raise OSError(f"{call} failed")

    async def acquire(self, instance_id):
        await self.record_call("acquire")
        return self

    async def renew(self):
        await self.record_call("renew")

    async def release(self):
        await self.record_call("release")

    async def work(self):
        await wait_until(lambda: self.calls.count("renew") >= 2)
        await self.record_call("work")
        return "done"

    def run(self):
        return tp.DistributedInstanceLock(self).with_lock("i", self.work)


async def test_renewal_ends_before_the_release():
    lease, tasks = RecordingLease(), asyncio.all_tasks()
    assert await lease.run() == "done"
    assert lease.calls[:3] == ["acquire", "renew", "renew"] and lease.calls[-2:] == ["work", "release"]
    assert asyncio.all_tasks() == tasks


async def test_failed_renewal_raises_after_the_work_completes():
    lease = RecordingLease("renew", "release")
    with pytest.raises(tp.LockRenewalError, match="renew failed"):
        await lease.run()
    assert lease.calls[-2:] == ["work", "release"]


async def test_work_error_takes_precedence():
    lease = RecordingLease("renew", "work", "release")
    with pytest.raises(OSError, match="work failed"):
        await lease.run()
    assert lease.calls[-1] == "release"


async def test_failed_release_is_logged_and_the_result_is_returned(caplog):
    assert await RecordingLease("release").run() == "done"
    assert "could not be released" in caplog.text and "OSError" in caplog.text


async def test_invalid_renew_interval_is_rejected_and_the_lease_released():
    lease = RecordingLease()
    lease.renew_interval_ms = 0
    with pytest.raises(tp.InvalidValue, match="renew_interval_ms"):
        await lease.run()
    assert lease.calls == ["acquire", "release"]
