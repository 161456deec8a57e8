"""A trigger that a port call queues for its own instance is saved with the step."""

import asyncio
from decimal import Decimal

import pytest

from tests.support.builder_driver import EngineHarness
from tests.support.flows import build_boundary_definition, build_event, build_sequence, build_task


async def test_queued_result_survives_a_cancelled_call():
    harness = EngineHarness(build_sequence(a=build_task(result="total")))
    harness.on["dispatch"] = lambda id, ticket, *_: harness.engine.on_task_completed(id, ticket, Decimal("1.10"))
    harness.raise_in("save", asyncio.CancelledError())
    with pytest.raises(asyncio.CancelledError):
        await harness.begin()
    harness.on.clear()
    assert await harness.builder.build().recover() == []
    (record,) = harness.storage.to_json()
    assert (record["state"], record["context"], len(harness.calls["dispatch"])) == ("SUCCEEDED", {"total": "1.10"}, 1)
    assert "pending" not in record["engine_data"]


async def test_queued_message_takes_effect_once_after_a_failed_save():
    boundary_event = build_event("MESSAGE", on="host", interrupts=False, messageName="ping")
    harness = EngineHarness(build_boundary_definition(build_task(), boundary_event, then=build_task("reply")))
    harness.on["on_event_node_entered"] = lambda wait: harness.engine.on_message_received(wait.instance_id, wait.ticket)

    def fail_once(_):
        del harness.on["save"]
        raise OSError

    harness.on["save"] = fail_once
    await harness.begin()
    await harness.engine.recover()
    instance = await harness.instance()
    assert [token.wait.name for token in instance.waiting].count("reply") == 1
    assert "pending" not in instance.engine_data


async def test_rejected_queued_trigger_is_not_delivered_again():
    harness = EngineHarness(
        build_boundary_definition(build_task(), build_event("MESSAGE", on="host", interrupts=True, messageName="abort"))
    )

    async def dispatch(instance_id, ticket, *_):
        await harness.engine.cancel(instance_id)
        await harness.engine.on_task_completed(instance_id, ticket, "late")

    harness.on["dispatch"] = dispatch
    await harness.begin()
    assert (len(await harness.entries("LATE_RESULT")), len(harness.calls["on_fault"])) == (1, 1)
    assert "pending" not in (await harness.instance()).engine_data


async def test_engine_without_an_effect_recovers_a_cancellation_that_follows_another_trigger():
    harness = EngineHarness(build_sequence(a=build_task(), b=build_task() | {"effects": ["stamp"]}))
    engine_without_effect = harness.engine
    harness.engine = harness.builder.with_effects({"stamp": lambda variables: {}}).build()

    async def dispatch(instance_id, ticket, *_):
        await harness.engine.on_task_completed(instance_id, ticket)
        await harness.engine.cancel(instance_id)

    harness.on["dispatch"] = dispatch
    harness.raise_in("save", asyncio.CancelledError())
    with pytest.raises(asyncio.CancelledError):
        await harness.begin()
    harness.on.clear()
    assert await engine_without_effect.recover() == []
    (record,) = harness.storage.to_json()
    assert (record["state"], "pending" in record["engine_data"]) == ("CANCELLED", False)
