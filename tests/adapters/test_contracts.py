import asyncio
import subprocess
import sys
from collections import defaultdict

import pytest
from msgspec.structs import replace

import towpath as tp
from tests.support.programs import require_program
from tests.test_docs import ROOT, iterate_blocks
from towpath.testing import ActivityLogStorageContract, InstanceLockContract, StateStorageContract


def test_documented_storage_passes_under_plain_pytest(tmp_path, monkeypatch):
    ((name, text),) = [(name, text) for kind, name, text in iterate_blocks(ROOT / "docs/adapters.md") if kind == "file"]
    (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    process = subprocess.run([sys.executable, "-m", "pytest", name], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and "11 passed" in process.stdout, process.stdout


class LastWriteWins(tp.InMemStateStorage):
    async def save(self, instance):
        await super().save(replace(instance, version=(await self.load(instance.id)).version))


class ChecksThenWrites(LastWriteWins):
    async def save(self, instance):
        if (await self.load(instance.id)).version != instance.version:
            raise tp.VersionConflictError(instance.id)
        await asyncio.sleep(0)
        await super().save(instance)


class DropsEngineData(tp.InMemStateStorage):
    async def create(self, instance):
        await super().create(replace(instance, engine_data={}))


class SharesTheObject(tp.InMemStateStorage):
    async def create(self, instance):
        self.stored = instance

    async def load(self, instance_id):
        return self.stored


class PagesByOffset(tp.InMemStateStorage):
    async def list_instance_ids_by_state(self, state, *, cursor=None, limit=None):
        ids, start = (await super().list_instance_ids_by_state(state)).ids, int(cursor or 0)
        return tp.InstanceIDPage(ids[start : start + limit], str(start + limit) if ids[start + limit :] else None)


class SortsByID(tp.InMemActivityLogStorage):
    async def list_for_instance(self, instance_id):
        return sorted(await super().list_for_instance(instance_id), key=lambda entry: entry.id)


class NoLock:
    async def with_lock(self, instance_id, work):
        return await work()


class OneLockForAll(tp.InProcessInstanceLock):
    async def with_lock(self, instance_id, work):
        return await super().with_lock("all", work)


class ReleasesOnlyOnSuccess:
    def __init__(self):
        self.locks = defaultdict(asyncio.Lock)

    async def with_lock(self, instance_id, work):
        await self.locks[instance_id].acquire()
        result = await work()
        self.locks[instance_id].release()
        return result


@pytest.mark.parametrize(
    ("contract", "adapter_class", "test"),
    [
        (StateStorageContract, LastWriteWins, "test_save_refuses_any_other_version"),
        (StateStorageContract, ChecksThenWrites, "test_one_of_several_simultaneous_saves_wins"),
        (StateStorageContract, DropsEngineData, "test_create_keeps_every_field"),
        (StateStorageContract, SharesTheObject, "test_nothing_is_shared_with_callers"),
        (StateStorageContract, PagesByOffset, "test_paging_skips_nothing_while_instances_end"),
        (ActivityLogStorageContract, SortsByID, "test_each_instance_lists_its_entries_in_the_order_appended"),
        (InstanceLockContract, NoLock, "test_work_on_one_instance_never_overlaps"),
        (InstanceLockContract, OneLockForAll, "test_instances_do_not_block_each_other"),
        (InstanceLockContract, ReleasesOnlyOnSuccess, "test_work_that_raises_releases_the_lock"),
        (InstanceLockContract, ReleasesOnlyOnSuccess, "test_cancelled_callers_release_the_lock"),
    ],
)
def test_contract_detects_a_defective_adapter(contract, adapter_class, test):
    tests = contract()
    tests.create, tests.timeout_s = adapter_class, 0.3
    with pytest.raises(AssertionError):
        getattr(tests, test)()


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_missing_program_skips_except_in_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="redis-server is not") as raised:
        require_program("redis-server")
    assert raised.type is outcome
