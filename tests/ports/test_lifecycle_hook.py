import pytest

from tests.support.builder_driver import EngineHarness, SortedJsonStorage
from tests.support.flows import build_boundary_definition, build_event, build_sequence, build_task

MESSAGE = build_event("MESSAGE", messageName="m")
TASK_WITH_BOUNDARY_TIMER = build_boundary_definition(
    build_task(), build_event("TIMER", on="host", timerDuration="PT1H")
)


def start_with_arming_hook(definition, **options):
    harness = EngineHarness(definition, storage=SortedJsonStorage(), **options)
    harness.on["on_event_node_entered"] = lambda context: {"for": context.node.id}
    return harness.begin()


@pytest.mark.parametrize("reason", ["RESOLVED", "CANCELLED", "FAILED"])
async def test_hook_receives_its_data_and_the_departure_reason(reason):
    harness = await start_with_arming_hook(TASK_WITH_BOUNDARY_TIMER, clock=lambda: 0)
    (entered,) = harness.calls["on_event_node_entered"]
    assert entered.timer.due_ms == 3_600_000
    assert (await harness.instance()).external_data == {entered.token_id: {"for": "boundary"}}
    if reason == "RESOLVED":
        await harness.engine.on_timer_fired(harness.id, entered.ticket)
    elif reason == "CANCELLED":
        await harness.engine.on_task_completed(*await harness.get_trigger_target("host"))
    else:
        with pytest.raises(Exception, match="no ERROR event"):
            await harness.engine.on_task_failed(*await harness.get_trigger_target("host"), "NO")
    (left,) = harness.calls["on_event_node_left"]
    assert (left.ticket, left.reason, left.data) == (entered.ticket, reason, {"for": "boundary"})
    assert (await harness.instance()).external_data == {}
    assert [(e.type, e.detail) for e in await harness.entries("EVENT_NODE_ARMED", "EVENT_NODE_DISARMED")] == [
        ("EVENT_NODE_ARMED", None),
        ("EVENT_NODE_DISARMED", {"reason": reason}),
    ]


async def test_hook_that_returns_none_adds_no_log_entries():
    harness = await EngineHarness(build_sequence(m=MESSAGE)).begin()
    await harness.engine.on_message_received(*await harness.get_trigger_target("m"))
    assert [left.data for left in harness.calls["on_event_node_left"]] == [None]
    assert await harness.entries("EVENT_NODE_ARMED", "EVENT_NODE_DISARMED") == []


async def test_token_moving_between_events_keeps_the_newer_data():
    harness = await start_with_arming_hook(build_sequence(m=MESSAGE, n=MESSAGE))
    await harness.engine.on_message_received(*await harness.get_trigger_target("m"))
    assert [*(await harness.instance()).external_data.values()] == [{"for": "n"}]


async def test_non_interrupting_boundary_event_stays_armed():
    harness = await start_with_arming_hook(
        build_boundary_definition(build_task(), build_event("MESSAGE", on="host", interrupts=False, messageName="m"))
    )
    await harness.engine.on_message_received(*await harness.get_trigger_target("boundary"))
    assert (len(harness.calls["on_event_node_entered"]), harness.calls["on_event_node_left"]) == (1, [])


async def test_error_in_on_event_node_left_fails_the_instance_and_removes_its_data():
    harness = await start_with_arming_hook(build_sequence(m=MESSAGE, n=MESSAGE))
    harness.raise_in("on_event_node_left", OSError())
    with pytest.raises(OSError):
        await harness.engine.on_message_received(*await harness.get_trigger_target("m"))
    instance = await harness.instance()
    assert (instance.state, instance.error.node_id, instance.external_data) == ("FAILED", "m", {})
    assert len(harness.calls["on_event_node_left"]) == 1


async def test_error_in_on_event_node_left_is_only_reported_under_incident_policy():
    harness = await start_with_arming_hook(build_sequence(m=MESSAGE, n=MESSAGE), fault_policy="INCIDENT")
    harness.raise_in("on_event_node_left", OSError())
    await harness.engine.on_message_received(*await harness.get_trigger_target("m"))
    assert (await harness.waiting(), [fault.node_id for fault in harness.calls["on_fault"]]) == (["n"], ["m"])
