"""Instances keep the version of the definition that they started with."""

import pytest

import towpath as tp
from tests.support.builder_driver import EngineHarness, create_handler_registry, list_stored_instances
from tests.support.flows import build_event, build_sequence, build_task

FIRST_VERSION = build_sequence(a=build_task("charge"), b=build_task("ship"))
SECOND_VERSION = build_sequence(a=build_task("charge"), b=build_task("refund"))


class UnversionedRegistry:
    def __init__(self, registry):
        self.load = registry.load


def get_task_types(harness):
    return [call[2] for call in harness.calls["dispatch"]]


async def test_instance_finishes_on_its_version_after_a_restart():
    harness = await EngineHarness(FIRST_VERSION).begin()
    harness.registry.add(SECOND_VERSION)
    registry = tp.InMemWorkflowRegistry.from_json(harness.registry.to_json())
    engine = harness.builder.with_definition_registry(registry).build()
    await engine.on_task_completed(*await harness.get_trigger_target("a"))
    harness.id = await engine.start("flow")
    await engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert get_task_types(harness) == ["charge", "ship", "charge", "refund"]
    assert (await harness.instance()).definition_version == tp.definition_digest(registry.list()[0])[:20]


async def test_call_is_rejected_when_the_registry_cannot_return_the_version():
    harness = EngineHarness(FIRST_VERSION)
    harness.engine = harness.builder.with_definition_registry(UnversionedRegistry(harness.registry)).build()
    before = await (await harness.begin()).instance()
    harness.registry.add(SECOND_VERSION)
    with pytest.raises(tp.Refused, match="has replaced it"):
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert (await harness.instance(), get_task_types(harness)) == (before, ["charge"])

    harness.registry.add(FIRST_VERSION)
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    last_task = await harness.get_trigger_target("b")
    await harness.engine.on_task_completed(*last_task)
    harness.registry.add(SECOND_VERSION)
    with pytest.raises(tp.StaleTrigger):
        await harness.engine.on_task_completed(*last_task)


async def test_child_runs_the_version_that_it_was_spawned_with():
    call = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "flow", "autoSubmit": False}]}}
    harness = EngineHarness(build_sequence("parent", call=call), node_handlers=create_handler_registry())
    harness.registry.add(FIRST_VERSION)
    await harness.begin()
    harness.registry.add(SECOND_VERSION)
    _, child = await list_stored_instances(harness.storage)
    harness.on["dispatch"] = lambda instance_id, ticket, *_: harness.engine.on_task_completed(instance_id, ticket)
    await harness.engine.submit(child.id)
    assert (get_task_types(harness), (await harness.instance()).state) == (["charge", "ship"], "SUCCEEDED")


async def test_record_without_a_version_is_pinned_at_its_next_step():
    harness = await EngineHarness(
        build_sequence(first=build_task(), a=build_task("charge"), b=build_task("ship"))
    ).begin()
    record = await harness.instance()
    record.definition_version = record.engine_data["origin"][1] = ""
    await harness.storage.save(record)
    harness.registry.add(SECOND_VERSION)
    with pytest.raises(tp.Refused, match="node 'first'"):
        await harness.engine.on_task_completed(*await harness.get_trigger_target("first"))
    harness.registry.add(harness.definition)
    await harness.engine.on_task_completed(*await harness.get_trigger_target("first"))
    harness.registry.add(SECOND_VERSION)
    await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert get_task_types(harness)[-1] == "ship"


@pytest.mark.parametrize(("context", "expected_key"), [({}, None), ({"order": [1]}, None), ({"order": 7}, "7")])
async def test_correlation_key_need_not_name_a_usable_variable(context, expected_key):
    harness = await EngineHarness(
        build_sequence(paid=build_event("MESSAGE", messageName="paid", correlationKey="order"))
    ).begin(context)
    assert [token.wait.key for token in (await harness.instance()).waiting] == [expected_key]
    await harness.engine.on_message_received(*await harness.get_trigger_target("paid"))
    assert (await harness.instance()).state == "SUCCEEDED"


async def test_engine_without_an_effect_rejects_calls_and_leaves_children_pending():
    child = build_sequence(a=build_task(), b=build_task() | {"effects": ["stamp"]})
    call = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "flow"}]}}
    harness = EngineHarness(build_sequence("parent", call=call), node_handlers=create_handler_registry())
    harness.registry.add(child)
    await harness.begin()
    assert (len(harness.storage.to_json()), await harness.engine.recover()) == (1, [harness.id])

    capable_engine = harness.builder.with_effects({"stamp": lambda variables: {"stamped": True}}).build()
    assert await capable_engine.recover() == []
    before, child_task = harness.storage.to_json(), harness.calls["dispatch"][0][:2]
    with pytest.raises(tp.MissingCapability, match="effect 'stamp'"):
        await harness.engine.on_task_completed(*child_task)
    assert harness.storage.to_json() == before
    await capable_engine.on_task_completed(*child_task)
    assert (await harness.storage.load(child_task[0])).context == {"stamped": True}


async def test_versions_that_differ_only_in_the_type_of_a_value_are_distinct():
    def build_definition(value):
        return build_sequence(a=build_task("charge") | {"effects": [{"set": {"flag": value}}]})

    harness = await EngineHarness(build_definition(1)).begin()
    harness.registry.add(build_definition(True))
    harness.id = await harness.engine.start("flow")
    assert (await harness.instance()).context["flag"] is True


async def test_engine_without_an_effect_cancels_the_instance():
    harness = EngineHarness(build_sequence(a=build_task(), b=build_task() | {"effects": ["stamp"]}))
    engine_without_effect = harness.engine
    harness.engine = harness.builder.with_effects({"stamp": lambda variables: {"stamped": True}}).build()
    await harness.begin()
    await engine_without_effect.cancel(harness.id)
    instance = await harness.instance()
    assert (instance.state, instance.context) == ("CANCELLED", {})
