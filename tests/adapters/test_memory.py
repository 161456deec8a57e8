import json
from types import SimpleNamespace

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task
from towpath.testing import ActivityLogStorageContract, StateStorageContract

ENTRY = tp.ActivityLogEntry("1", "i", tp.ActivityLogEntryType.FAULT, "2030-01-01T00:00:00Z", detail={"a": [1]})


class TestStateStorage(StateStorageContract):
    create = tp.InMemStateStorage


class TestActivityLog(ActivityLogStorageContract):
    create = tp.InMemActivityLogStorage


class TestTappedActivityLog(ActivityLogStorageContract):
    async def create(self):
        return tp.TappingActivityLogStorage(tp.InMemActivityLogStorage(), lambda entry: None)


def restore_from_snapshot(adapter):
    return type(adapter).from_json(json.loads(json.dumps(adapter.to_json())))


async def test_restored_storage_continues_from_the_saved_version():
    storage = tp.InMemStateStorage()
    instance = tp.WorkflowInstance("i", "flow", tp.WorkflowState.WAITING, {"a": 1}, {"t": tp.Token("t", "n", "k")})
    await storage.create(instance)
    await storage.save(instance)
    copy = restore_from_snapshot(storage)
    assert await copy.load("i") == await storage.load("i")
    assert await copy.list_instance_ids_by_state(tp.WorkflowState.WAITING) == tp.InstanceIDPage(["i"])
    with pytest.raises(tp.VersionConflictError, match="expected version 0, found 1"):
        await copy.save(instance)


@pytest.mark.parametrize("options", [{"limit": 0}, {"cursor": "-1"}, {"cursor": "x"}])
async def test_invalid_paging_is_rejected(options):
    with pytest.raises(tp.InvalidValue, match=next(iter(options))):
        await tp.InMemStateStorage().list_instance_ids_by_state(tp.WorkflowState.WAITING, **options)


@pytest.mark.parametrize("adapter_class", [tp.InMemStateStorage, tp.InMemWorkflowRegistry, tp.InMemActivityLogStorage])
def test_invalid_snapshot_is_rejected(adapter_class):
    with pytest.raises(tp.InvalidValue, match="to_json"):
        adapter_class.from_json([7])


async def test_restored_log_shares_no_values_with_callers():
    log = tp.InMemActivityLogStorage()
    await log.append(ENTRY)
    (await log.list_for_instance("i"))[0].detail["a"].clear()
    (entry,) = await restore_from_snapshot(log).list_for_instance("i")
    assert (entry, entry.detail) == (ENTRY, {"a": [1]})


async def test_registry_validates_added_definitions():
    registry = tp.InMemWorkflowRegistry()
    added = registry.add(build_sequence(work=build_task()))
    assert (await registry.load("flow"), registry.list(), registry.has("flow")) == (added, [added], True)
    with pytest.raises(tp.InvalidDefinition):
        registry.add(build_sequence() | {"edges": []})
    assert [registry.remove("flow"), registry.remove("flow"), await registry.load("flow")] == [True, False, None]


async def test_custom_nodes_survive_a_snapshot():
    rules = SimpleNamespace(config_type=None, validate=lambda *_: [])
    registry = tp.InMemWorkflowRegistry(node_types={"STAMP": rules})
    added = registry.add(build_sequence(stamp={"nodeType": "STAMP", "config": {"ink": "red"}}, work=build_task()))
    assert await restore_from_snapshot(registry).load("flow") == added


async def test_on_append_runs_after_the_append_and_its_error_is_only_logged(caplog):
    inner, calls = tp.InMemActivityLogStorage(), []

    async def on_append(entry):
        calls.append((entry, await inner.list_for_instance("i")))
        raise OSError("feed closed")

    await tp.TappingActivityLogStorage(inner, on_append).append(ENTRY)
    assert calls == [(ENTRY, [ENTRY])] and "on_append failed" in caplog.text and "OSError" in caplog.text
